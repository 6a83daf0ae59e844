"""Server and model settings, and the reader of their files."""
