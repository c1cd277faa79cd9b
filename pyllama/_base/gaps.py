"""The empty cells of a table."""

import math
import sys


def is_gap(value: object) -> bool:
    """pandas fills one with NaN, or with an NA of its own."""
    is_nan = isinstance(value, float) and math.isnan(value)
    return is_nan or value is None or value is getattr(sys.modules.get("pandas"), "NA", None)
