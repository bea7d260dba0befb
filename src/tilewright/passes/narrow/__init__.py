"""Products of operands that were widened from fewer bits."""
