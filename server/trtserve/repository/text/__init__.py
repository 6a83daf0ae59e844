"""Reads a text model's tokenizer and its sentence-transformers files."""
