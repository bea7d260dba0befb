"""The layout of `tw_state_tensor` in the runtime's header, in words. Saved models depend on it."""

MAX_RANK = 32
DATA, CAPACITY, IS_SET, NEXT_BLOCK, SHAPE = range(5)
NEXT_SHAPE = SHAPE + MAX_RANK
ENTRY_WORDS = NEXT_SHAPE + MAX_RANK
FIRST_STATE_BLOCK = 2  # the states take the blocks from this one on
