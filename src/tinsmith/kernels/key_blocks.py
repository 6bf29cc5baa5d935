"""A sequence's keys are cut into *blocks* at fixed positions, whatever the batch.

Decoding gives each block to a program of its own, and then merges the blocks in order. The exact mode's training and
prefill go through the same blocks in one program, and so get the same bits.

The first 16 blocks have `SHORTEST` keys each. From there on, each doubling of the position takes 8 blocks.
So a short context still occupies the GPU, and a context of 262,144 tokens has only 72 blocks.
"""

SHORTEST = 128
PER_DOUBLING = 8


def count_blocks(keys: int) -> int:
    """How many blocks a sequence with this many keys has."""
    units = -(-keys // SHORTEST)
    doublings = 0
    while units > 2 * PER_DOUBLING:
        units = -(-units // 2)
        doublings += 1
    return units + doublings * PER_DOUBLING
