"""Logs a request and makes its span. Handlers and exporters may be slow, so its reader does that."""

import contextvars
import logging
import sys
import traceback
from collections.abc import Mapping

from pyllama.runtime.channel import Channel, detached
from pyllama.watching import spans
from pyllama.watching.records import Record, record_of

_log = logging.getLogger("pyllama.requests")
_MESSAGE = (
    "%(operation)s %(id)d on %(model)s: %(ending)s; "
    "%(prompt_tokens)d tokens in (%(cached_tokens)d cached), %(completion_tokens)d out; "
    "%(queue_seconds).3f s queued, %(prompt_seconds).3f s reading, "
    "%(generation_seconds).3f s generating"
)


def is_heard() -> bool:
    return _log.isEnabledFor(logging.INFO) or spans.may_trace()


def tell(record: Record, parameters: Mapping[str, object], created: float) -> None:
    try:
        if tracer := spans.tracer():
            spans.make(tracer, record, parameters, created)
        if _log.isEnabledFor(logging.INFO):
            fields = record._asdict()
            shown = {**fields, "ending": record.error or record.outcome}
            _log.info(_MESSAGE, shown, extra={"pyllama": fields})
    except Exception:  # as `logging` treats a broken handler: the request must not suffer
        if logging.raiseExceptions:
            traceback.print_exc()


class Report:
    """It is sent once: when the end is read, on cancelling, or at the latest when it is dropped.

    Leaving `with` ends the request, if nothing else has, and sends it.
    """

    def __init__(
        self, channel: Channel, operation: str, model: str, options: Mapping[str, object]
    ) -> None:
        self.channel, self._operation, self._model = channel, operation, model
        self._parameters = spans.parameters(options) if options else {}
        # It holds the parent span, and whatever the application's log filters read.
        self._unsent = [contextvars.copy_context()]
        channel.watch(self._send_if_cancelled)

    def send(self, *, has_calls: bool = False) -> None:
        """Once the channel has ended."""
        try:
            context = self._unsent.pop()
        except IndexError:
            return
        if is_heard():
            record = record_of(self.channel, self._operation, self._model)
            if has_calls and record.outcome == "stop":
                record = record._replace(outcome="tool_calls")
            context.run(tell, record, self._parameters, self.channel.tally.created)

    def abandon(self, error: BaseException) -> None:
        """For an error in the caller's own thread."""
        if not self.channel.ended:
            self.channel.end(detached(error) if isinstance(error, Exception) else "cancelled")
        self.send()

    def __enter__(self) -> Channel:
        return self.channel

    def __exit__(self, kind: object, error: BaseException | None, frames: object) -> None:
        if error is not None:
            return self.abandon(error)
        if not self.channel.ended:
            self.channel.end("stop")
        return self.send()

    def __del__(self) -> None:
        if not sys.is_finalizing() and getattr(self, "_unsent", None) and self.channel.ended:
            self.send()

    def _send_if_cancelled(self) -> None:
        if self.channel.ending.outcome == "cancelled":
            self.send()
