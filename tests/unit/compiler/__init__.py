"""Tests of `trtserve.compiler`."""
