"""The benchmarks. Run each as a module: `python -m benchmarks.memory.ledger`."""
