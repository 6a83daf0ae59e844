"""Runs a model at load, to measure its memory and time and to check its answers."""
