"""Finds models, their configs and their files, on disk or on the Hugging Face hub."""
