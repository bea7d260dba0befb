"""The rules that write the default schedule for a CPU."""
