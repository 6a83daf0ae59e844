"""Resolves a model's config against its signature and the server's defaults."""
