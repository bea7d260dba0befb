"""Reverse-mode differentiation of the graph's few kinds of node. Its results are ordinary graphs."""
