"""Comparisons with the models' own libraries. They need `make test-reference`'s environment."""
