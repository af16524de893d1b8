"""GPU kernels written as scalar JAX for one CUDA thread.

`launch` starts a kernel, `thread` holds the operations that its body may use, and `kernels` holds the schedules.
"""
