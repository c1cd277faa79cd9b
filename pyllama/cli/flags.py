"""Short ways to declare a flag. `names` are click's, with spaces between them."""

import functools
from collections.abc import Callable
from typing import Any

import click

Command = Callable[..., Any]
Decorator = Callable[[Command], Command]


def one(names: str, metavar: str, help: str, **more: Any) -> Decorator:
    return click.option(*names.split(), metavar=metavar, help=help, **more)


def many(names: str, metavar: str, help: str, **more: Any) -> Decorator:
    return one(names, metavar, f"{help} Repeatable.", multiple=True, **more)


def count(names: str, help: str, **more: Any) -> Decorator:
    return one(names, "N", help, type=int, **more)


def bundle(parameter: str, *flags: Decorator) -> Decorator:
    """Pass those of `flags` that were given as one dict, in the argument `parameter`."""

    def with_flags(command: Command) -> Command:
        return functools.reduce(lambda inner, flag: flag(inner), reversed(flags), command)

    names = [str(each.name) for each in click.command()(with_flags(lambda: None)).params]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def gathering(**arguments: Any) -> Any:
            values = {name: arguments.pop(name) for name in names}
            given = {name: value for name, value in values.items() if value not in (None, ())}
            arguments[parameter] = {**arguments.get(parameter, {}), **given}
            return command(**arguments)

        return with_flags(gathering)

    return decorate
