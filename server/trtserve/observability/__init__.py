"""Reports on the server: Prometheus metrics, and the memory and status reports."""
