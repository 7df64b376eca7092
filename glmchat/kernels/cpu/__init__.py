"""The CPU back end: numba with vector intrinsics."""
