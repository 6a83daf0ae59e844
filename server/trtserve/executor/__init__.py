"""Carries out the scheduler's decisions, on a device's streams."""
