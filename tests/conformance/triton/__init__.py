"""Scripts that run a real Triton and a real perf_analyzer beside trtserve."""
