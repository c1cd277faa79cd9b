"""What the engine does not remember about a sequence."""

from dataclasses import dataclass, field

from pyllama.core.engine import Floats
from pyllama.core.outputs import Rows


@dataclass
class History:
    tokens: list[int] | None = field(default_factory=list)
    """None once reading tokens again would not rebuild the sequence."""
    logits: Floats | int | None = None
    """The row after the last token, or its index while the engine still has it."""
    shares_cells: bool = False
    stacked_cells: int = 0
    """At most this many cells have the same position as another."""

    def last_logits(self, rows: Rows) -> Floats | None:
        if isinstance(self.logits, int):
            self.logits = rows.get(self.logits)
        return self.logits

    def extend(self, position: int, tokens: list[int] | None, output: int | None) -> None:
        if self.tokens is None or tokens is None or len(self.tokens) != position:
            self.tokens = None
        else:
            self.tokens += tokens
        self.logits = output

    def cut(self, end: int) -> None:
        if self.tokens is not None:
            del self.tokens[end:]
        self.logits = None
