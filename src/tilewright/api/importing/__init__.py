"""The public functions that make a graph from another framework's model."""
