"""Everything that users call: the Python interface, tensor expressions, the command line and the PyTorch backend."""
