"""Tests of trtserve.processes."""
