"""A double of pycuda."""
