"""Takes attention a block of keys at a time, with an online softmax, so that its memory is linear in the length.

`match.py` finds it in the graph, `masks.py` finds the blocks that a mask hides, and `blocks.py` writes the kernel.
"""
