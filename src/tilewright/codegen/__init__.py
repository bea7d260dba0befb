"""Turns scheduled kernels into loops, the graph into a host program, and both into machine code or GPU source."""
