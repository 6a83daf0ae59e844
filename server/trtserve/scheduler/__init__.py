"""Decides what runs next and what is freed. It has no thread, clock or backend."""
