"""`--workers`: a supervisor, the core in a process of its own, and several front ends."""
