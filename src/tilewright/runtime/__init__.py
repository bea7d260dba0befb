"""Loads compiled code and calls it."""
