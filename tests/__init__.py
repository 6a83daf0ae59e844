"""The tests. They share code through `tests.support`, and never import one another."""
