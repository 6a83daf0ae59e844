"""Tests of `trtserve.backends`."""
