"""Tests of `trtserve.protocol`."""
