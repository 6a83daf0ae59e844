"""Converts Open Inference Protocol bodies to and from arrays. It does no I/O."""
