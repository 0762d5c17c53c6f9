"""Fused training kernels for x86 CPUs, in C. Each has a plain PyTorch twin, which runs wherever they cannot."""
