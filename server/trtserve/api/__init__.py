"""The front end: FastAPI routes, the inference fast path in front of them, and gRPC."""
