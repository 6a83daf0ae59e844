"""What the doubles of tensorrt, tensorrt_lean and tensorrt_rtx have in common."""
