"""Tests of `trtserve.profiler`."""
