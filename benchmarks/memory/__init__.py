"""The memory that models hold, and what sharing and eviction cost."""
