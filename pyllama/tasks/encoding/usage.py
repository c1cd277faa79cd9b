"""How many tokens an encoder reads for a call."""

from pyllama.tasks.encoding.inputs import Inputs
from pyllama.tasks.encoding.task import EncoderTask


def tokens_read(
    task: EncoderTask,
    texts: list[str],
    *,
    truncate: bool,
    prompt: str = "",
    query: str | None = None,
) -> int:
    inputs = Inputs(task._tokenizer, "texts", texts, task._cut(truncate), prompt, query)
    return sum(len(inputs.input(index).tokens) for index in range(len(inputs)))
