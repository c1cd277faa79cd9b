"""Where memory that cannot rewind gets a checkpoint. Pure: positions in, positions out.

The gap below a checkpoint is at most `SPACING` more than its distance from the prompt's end. So a
change d tokens from the end has a checkpoint at most 2d + `SPACING` tokens from it.
"""

from collections.abc import Sequence

SPACING = 64


def cuts(length: int) -> set[int]:
    """The positions 64, 192, 448... before the end of a prompt."""
    distances = (SPACING * (2**n - 1) for n in range(1, length.bit_length() + 1))
    return {length - distance for distance in distances if distance < length}


def worth_keeping(positions: Sequence[int], n_prompt: int) -> set[int]:
    """Drop the ascending `positions` that the rule above does not need.

    Past the prompt, the same rule is applied to the last of them, so a long reply keeps few.
    """
    kept = list(positions[-1:])
    for index in reversed(range(len(positions) - 1)):
        below, above = positions[index - 1] if index else 0, kept[-1]
        end = n_prompt if positions[index] <= n_prompt else positions[-1]
        if above - below > end - above + SPACING:
            kept.append(positions[index])
    return set(kept)
