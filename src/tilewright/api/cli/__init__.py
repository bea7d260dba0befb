"""The command line: `main` declares the commands, and each has a module that is imported only when it runs."""
