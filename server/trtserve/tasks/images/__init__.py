"""Turns the pictures in a request into tensors."""
