"""Triton's config.pbtxt. It needs gRPC's libraries, so it is imported only when there is one."""
