"""Tests of `trtserve.repository`."""
