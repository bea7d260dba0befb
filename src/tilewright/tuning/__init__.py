"""The auto-tuner: finds the kernels of a model, searches their schedules, and records what it measures."""
