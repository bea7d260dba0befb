"""Rewrites 3x3 convolutions by Winograd's method, F(m x m, 3 x 3), where that is expected to be faster.

Each (m + 2) x (m + 2) patch of the input and each filter is transformed, the two are multiplied point by point and
summed over channels, and each result is transformed into m x m outputs. That takes 2.25 (m = 2) or 4 (m = 4) times
fewer multiplications, and 1.8 or 4 times the weights. `fallback.py` keeps it from the values that it would spoil.
`along_axis.py` does the same along one axis, for other convolutions.
"""
