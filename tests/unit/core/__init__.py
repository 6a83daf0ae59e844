"""Tests of `trtserve.core`."""
