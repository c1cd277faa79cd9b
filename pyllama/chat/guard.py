"""Hides the markers in one request's texts from its template, and gives back only those of a Raw."""

from pyllama.chat.markers import Markers, Parts, sentinel_for, without
from pyllama.chat.prompt import Raw


class Guard:
    def __init__(self, markers: Markers, every_text: str) -> None:
        self._markers = markers
        self._in_text = sentinel_for(every_text)
        self._in_raw = sentinel_for(every_text + self._in_text)
        self.has_hidden_raw = False

    def hiding(self, text: str) -> str:
        """Any marker that is then rendered from a text was made by the template's filters."""
        if not isinstance(text, Raw):
            return self._markers.guard(text, self._in_text)
        pieces = self._markers.split(text)
        self.has_hidden_raw |= len(pieces) > 1
        return self._in_raw.join(pieces)

    def sparing_raw(self, text: str) -> str:
        return text if isinstance(text, Raw) else self.hiding(text)

    def sees_new_markers(self, parts: Parts) -> bool:
        return self._markers.searched(parts, self._in_text) != "".join(text for text, _ in parts)

    def pieces(self, parts: Parts) -> list[str]:
        rendered = self._markers.searched(parts, self._in_text)
        return self._markers.unguard(without(rendered, self._in_raw), self._in_text)
