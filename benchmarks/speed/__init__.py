"""Throughput and latency, against other servers and libraries."""
