"""What `progress=` means, for every long call."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from pyllama.errors import InvalidArgumentError

Report = Callable[[float], object]
Progress = bool | Report
"""True for a bar on stderr, or a callable that takes the fraction done, from 0 to 1."""


@contextmanager
def reporting(progress: Progress, label: str) -> Iterator[Report]:
    """Give the callable through which one phase of work reports its fraction done."""
    if callable(progress):
        yield progress
    elif progress is True and sys.stderr:  # a windowed program has none
        from tqdm import tqdm  # slow to import

        layout = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
        with tqdm(total=1.0, desc=label, bar_format=layout, leave=False) as bar:
            yield lambda fraction: bar.update(min(fraction, 1.0) - bar.n)
    elif isinstance(progress, bool | None):
        yield lambda fraction: None
    else:
        raise InvalidArgumentError(f"progress must be a bool or a callable, not {progress!r}")
