"""Converts a model to a lower precision, and checks how far its answers move."""
