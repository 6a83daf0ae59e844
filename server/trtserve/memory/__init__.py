"""Accounts for a device's memory: the ledger, the budget and the pool."""
