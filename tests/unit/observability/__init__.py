"""Tests of `trtserve.observability`."""
