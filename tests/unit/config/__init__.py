"""Tests of `trtserve.config`."""
