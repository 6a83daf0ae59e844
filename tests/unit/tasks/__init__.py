"""Tests of `trtserve.tasks`."""
