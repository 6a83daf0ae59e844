"""Prometheus metrics, collected from snapshots."""
