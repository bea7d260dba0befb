"""Low precision: rounding a model's matmuls on request, and multiplying quantised operands as they are stored."""
