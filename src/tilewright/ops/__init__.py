"""The operator library. An operator is a function that builds nodes; running it infers the shapes."""
