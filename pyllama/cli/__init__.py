"""The `pyllama` command."""

import argparse
import os
import re
import sys
from collections.abc import Sequence

from pyllama.errors import Error
from pyllama.tasks.llm import LLM

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# A model must not be able to drive the terminal.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        _run(options)
    except Error as error:
        print(f"pyllama: {' '.join(str(error).split())}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader has had enough, and the flush at exit must not fail too
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="pyllama", description="Run language models locally.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    run = commands.add_parser("run", help="stream the answer to a prompt", allow_abbrev=False)
    run.add_argument("prompt")
    run.add_argument(
        "-m",
        "--model",
        metavar="SOURCE",
        help="a GGUF file, a checkpoint folder or org/repo[:QUANT]",
    )
    run.add_argument("--complete", action="store_true", help="continue the text, with no template")
    run.add_argument("-n", "--max-tokens", type=int, metavar="N")
    run.add_argument("--temperature", type=float, metavar="T")
    run.add_argument("--seed", type=int, metavar="N")
    run.add_argument("--n-ctx", type=int, metavar="N", help="the most tokens of prompt and answer")
    run.add_argument("--threads", type=int, metavar="N")
    return parser


def _run(options: argparse.Namespace) -> None:
    if options.model is None:
        print(
            f"Using {DEFAULT_MODEL}, a tiny model that is often wrong. "
            "Choose another with -m FILE.gguf or -m org/repo.",
            file=sys.stderr,
        )
    source = DEFAULT_MODEL if options.model is None else options.model
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    with LLM(
        source,
        n_ctx=options.n_ctx,
        parallel=1,
        threads=options.threads,
        progress=sys.stderr.isatty(),
    ) as llm:
        start = llm.stream_complete if options.complete else llm.stream_chat
        stream = start(
            options.prompt,
            max_tokens=options.max_tokens,
            temperature=options.temperature,
            seed=options.seed,
        )
        for chunk in stream:
            print(_CONTROL_CHARACTERS.sub("", chunk.text), end="", flush=True)
        print(flush=True)
        if (reply := stream.result()).finish_reason == "length":
            limit = "--max-tokens" if len(reply.tokens) == options.max_tokens else "--n-ctx"
            print(f"pyllama: the answer was cut off by {limit}", file=sys.stderr)
