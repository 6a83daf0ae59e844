"""What tests share: servers, models, callers and the doubles of NVIDIA's libraries."""
