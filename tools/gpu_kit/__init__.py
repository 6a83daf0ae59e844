"""The GPU kit: one archive that checks trtserve on a GPU host with no network. See its page."""
