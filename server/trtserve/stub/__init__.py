"""What runs in a Python model's own process.

That interpreter may be the user's. So this package needs only NumPy and `trtserve.transport`, and
runs on Python 3.8.
"""
