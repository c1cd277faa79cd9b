"""Receives the engine's log, after each call and in the thread that made it."""

import logging
import re
import threading
from collections import deque

logger = logging.getLogger("pyllama.engine")
logger.addHandler(logging.NullHandler())

# The engine's own debugging speaks at each step, and would bury an application's.
_CHATTER = 5

# By ggml_log_level. Level 0 is for progress marks, and level 5 continues the last message.
_LEVELS = {
    0: _CHATTER,
    1: _CHATTER,
    2: logging.INFO,
    3: logging.WARNING,
    4: logging.ERROR,
}

_FALSE_ALARMS = re.compile(
    # It compares the trained length with the pool that all sequences share, not with one's own.
    "possible training context overflow"
    # What it says of a step that was cancelled.
    "|(compute_async failed with error|failed to compute graph, compute status:) 1$"
    "|removing memory module entries"
    # It says so at each request, though pyllama has put them in the system message.
    "|does not natively describe tools"
    # What upstream's parser cannot read is then taken as text.
    "|: unparsed .* output$"
)
_QUOTED_REPLY = re.compile(r"(: unparsed [^:]* output): .*", re.DOTALL)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.level = _CHATTER
        self.unfinished = ""
        self.errors: deque[str] = deque(maxlen=4)


_thread = _Thread()


def receive(level: int, text: str) -> None:
    _thread.level = level = _LEVELS.get(level, _thread.level)
    if level == _CHATTER and not logger.isEnabledFor(level) and not _thread.unfinished:
        return
    if ": unparsed " in text:
        text = _QUOTED_REPLY.sub(r"\1\n", text)
    # The engine logs __func__, which has our symbol prefix.
    *lines, _thread.unfinished = (_thread.unfinished + text.removeprefix("pyllama_")).split("\n")
    for line in filter(str.strip, lines):
        is_false_alarm = level > logging.INFO and _FALSE_ALARMS.search(line)
        if level == logging.ERROR and not is_false_alarm:
            _thread.errors.append(line)
        logger.log(_CHATTER if is_false_alarm else level, "%s", line)


def take_errors() -> list[str]:
    """The latest errors that the engine logged in this thread since the last call."""
    errors = list(_thread.errors)
    _thread.errors.clear()
    return errors
