"""A regular package, so that it wins over the namespace package of the real bindings."""
