"""MXNet checkpoints, read without MXNet."""
