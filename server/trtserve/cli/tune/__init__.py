"""`trtserve tune`: proposes profiles and strategies, and writes them on request."""
