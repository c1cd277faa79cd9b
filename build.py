#!/usr/bin/env python3
"""Builds, runs and tests pyllama in an environment of its own, .venv, which it sets up."""

import argparse
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from bindings import BuildError, compiler, environment

PASS_THROUGH = ("run", "test")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add(name: str, summary: str) -> argparse.ArgumentParser:
        command = commands.add_parser(
            name, help=summary, add_help=name not in PASS_THROUGH, allow_abbrev=False
        )
        origin = command.add_mutually_exclusive_group()
        origin.add_argument("--origin", choices=["sdist", "git"], help="fetch the engine from here")
        origin.add_argument("--source", type=Path, metavar="DIR", help="take the engine from DIR")
        return command

    add("run", "build, then answer a prompt; other arguments go to `pyllama run`")
    add("test", "build, then run the tests; other arguments go to pytest")
    add("lint", "run ruff, mypy and import-linter, and build the manual")
    add("vendor", "fetch and verify the engine's source")
    add("generate", "rewrite the ABI manifest and the stubs from the headers")
    native = add("native", "compile for this machine, and install into .venv")
    native.add_argument(
        "--backend",
        action="append",
        choices=["cuda", "vulkan", "metal", "rpc", "none"],
        help="build this plugin too; may be repeated, and is remembered",
    )
    add("wheel", "build an sdist and a wheel with every CPU variant, into dist/")
    abi = add("abi", "compare headers with the ABI manifest, and fail on a break")
    abi.add_argument("--diff", type=Path, metavar="DIR", help="another llama.cpp tree")
    pin = commands.add_parser("pin", help="move to another engine", allow_abbrev=False)
    pin.set_defaults(origin=None, source=None)
    engine = pin.add_mutually_exclusive_group(required=True)
    engine.add_argument("engine", nargs="?", help="a folder, or llama-cpp-python==VERSION")
    engine.add_argument("--git", metavar="REVISION", help="a branch, tag or commit of upstream's")
    pin.add_argument("--commit", metavar="HASH", help="for a copy that does not name its commit")
    return parser


def main() -> int:
    parser = make_parser()
    options, rest = parser.parse_known_args()
    if rest and options.command not in PASS_THROUGH:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if options.command != "vendor" and not compiler.zig_target():  # which the environment brings
        compiler.require_toolchain()
    environment.create()
    if not environment.is_active():
        return subprocess.call([environment.PYTHON, *sys.argv], env=environment.variables())

    from bindings import commands  # needs the environment's packages

    if options.command == "vendor" or options.origin or options.source:
        commands.fetch(options.origin, options.source)
    actions: dict[str, Callable[[], int | None]] = {
        "run": lambda: commands.run(rest),
        "test": lambda: commands.test(rest),
        "lint": commands.lint,
        "vendor": lambda: 0,
        "generate": commands.regenerate,
        "native": lambda: commands.install(options.backend),
        "wheel": commands.build_wheel,
        "abi": lambda: commands.compare_abi(options.diff),
        "pin": lambda: commands.move_pin(options.engine, options.git, options.commit),
    }
    return actions[options.command]() or 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except BuildError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
