"""Tests of `trtserve.scheduler`."""
