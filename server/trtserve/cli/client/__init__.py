"""The commands that call a running server: `infer` and `bench`."""
