"""Triton's system shared memory: tensors that lie in a caller's own memory."""
