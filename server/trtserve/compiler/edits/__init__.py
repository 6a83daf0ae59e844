"""Edits that a config asks for in a graph: pooling and fused preprocessing."""
