"""The HTTP front end: FastAPI routes, with inference as a raw ASGI route in front of them."""
