"""Turns a model file and its config into a compiled model, through the build cache."""
