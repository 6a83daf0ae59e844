"""Checks that batching and padding leave a model's answers as they are."""
