"""Triton kernels for the default metric on NVIDIA GPUs. Only `launch.py` and the kernel modules import Triton."""
