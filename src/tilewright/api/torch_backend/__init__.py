"""The backend of `torch.compile(module, backend="tilewright")`, which PyTorch finds by its entry point."""
