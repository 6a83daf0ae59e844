"""Finds models, and loads, swaps, evicts and unloads them."""
