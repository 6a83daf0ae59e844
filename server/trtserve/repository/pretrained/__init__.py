"""Serves a hub repository, or a folder that is laid out like one, by what its own files say."""
