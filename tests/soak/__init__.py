"""One server under every kind of traffic for a long time: `make soak`."""
