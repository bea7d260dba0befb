"""Rounds the operands of products to fewer bits, and widens them again. The pass `narrow_products` does the rest."""
