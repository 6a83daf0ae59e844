"""The HTTP front end: FastAPI routes, and the inference fast path in front of them."""
