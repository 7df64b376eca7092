"""The CUDA back end: .cu files compiled by NVRTC and launched through CuPy."""
