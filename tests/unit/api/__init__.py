"""Tests of `trtserve.api`."""
