"""Runs Python models, each instance in a process of its own. `trtserve.stub` is their side."""
