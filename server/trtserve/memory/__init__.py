"""The books on a device's memory: ledger, budget and pool."""
