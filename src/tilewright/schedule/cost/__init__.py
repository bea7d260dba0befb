"""The cost model for a CPU: estimates of cycles, by which the rules and the grouping of kernels choose."""
