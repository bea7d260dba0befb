"""The operators that users call, on `te` tensors and NumPy arrays, with the arguments of NumPy or PyTorch."""
