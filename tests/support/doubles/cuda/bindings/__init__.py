"""A double of cuda-bindings."""
