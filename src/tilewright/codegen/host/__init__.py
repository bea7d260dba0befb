"""The host program, which checks sizes, plans memory and launches the kernels."""
