"""What callers see of a server that has more work than it can take."""
