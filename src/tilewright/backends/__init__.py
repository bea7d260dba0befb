"""Back ends: from loops to machine code. None of them knows an operator by name."""
