"""Stores matrices of weights in as few bytes as hold them exactly, and once for all their readers.

Most weights are packed by their kernel's schedule. These are packed in the graph, since a product and a lookup must
agree on the layout of a table that they share, and since four bits have no address.
"""
