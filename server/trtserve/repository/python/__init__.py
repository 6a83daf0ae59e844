"""Loads Python models: their files, their interpreters, and their processes."""
