"""Runs kernels on a GPU, through CUDA or OpenCL."""
