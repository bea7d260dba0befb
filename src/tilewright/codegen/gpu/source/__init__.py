"""Kernels as CUDA or OpenCL source: one printer, and a prelude for each."""
