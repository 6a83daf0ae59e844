"""Open Inference Protocol bodies to and from arrays. No I/O."""
