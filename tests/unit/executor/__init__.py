"""Tests of `trtserve.executor`."""
