"""Translators from other formats into the operator library."""
