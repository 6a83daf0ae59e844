"""Reads how an image model's own files say that its pictures are prepared."""
