"""tilewright: a deep-learning compiler."""
