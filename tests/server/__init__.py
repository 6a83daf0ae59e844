"""Tests of a whole server, through its ports."""
