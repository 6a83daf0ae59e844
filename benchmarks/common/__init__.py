"""What benchmarks share: servers, models and clients."""
