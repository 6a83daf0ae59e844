"""Tests of `trtserve.cli`."""
