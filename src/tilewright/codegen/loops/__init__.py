"""Lowers a schedule to loops, and holds the passes over loops."""
