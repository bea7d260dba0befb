"""The tensors and expressions that users hold. They wrap the IR's, which trust their callers as these cannot."""
