"""The rules that write the default schedule for a GPU, and span the space that the tuner searches."""
