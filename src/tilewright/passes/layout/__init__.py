"""Chooses the order of each tensor in memory.

A contraction puts its columns last, which makes convolutions channels-last, and joins the rows that it can walk as
one. What follows it element by element takes its shape, and anything else the order of its largest input. So a
transpose only renames axes, and data moves only where something other than a compute needs its declared order.

For example, the result y[n, f, h, w] of a 1x1 convolution, declared as (1, 64, 8, 8), is stored as a (64, 64) matrix
with that element at (h * 8 + w, f). The ReLU after it then runs over that matrix, and never sees the four axes.
"""
