"""Tests of one package each, in folders that mirror `trtserve`."""
