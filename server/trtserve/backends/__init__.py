"""The contract between the server and an inference library, and the libraries behind it."""
