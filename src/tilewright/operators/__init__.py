"""The operator library. An operator is a function that builds nodes, and running it infers the shapes."""
