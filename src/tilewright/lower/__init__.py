"""Lowering: from scheduled kernels to loops, and from the graph to the host program that calls them."""
