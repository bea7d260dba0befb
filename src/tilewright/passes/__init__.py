"""Rewrites of the graph. Each is one module with one entry function, and `pipeline` lists them in order."""
