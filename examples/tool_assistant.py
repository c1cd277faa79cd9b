"""Answer a QUESTION about dates, by calling Python functions. The MODEL's template needs tools."""

from datetime import date, timedelta

import click

import pyllama as pl


# The model sees each function's name, docstring and annotations. Its arguments arrive as those types.
def today() -> date:
    """Get today's date."""
    return date.today()


def weekday(day: date) -> str:
    """Get the day of the week on which a date falls."""
    return f"{day:%A}"


def add_days(start: date, days: int) -> date:
    """Get the date that is some days after another.

    Args:
        start: The date to count from.
        days: How many days to add. Negative numbers count back.
    """
    return start + timedelta(days)


@click.command(help=__doc__)
@click.argument("model")
@click.argument("question")
def main(model: str, question: str) -> None:
    with pl.LLM(model, n_ctx=4096, parallel=1, progress=True) as llm:
        talk = llm.conversation(
            "Use the tools for anything to do with dates.", tools=[today, weekday, add_days]
        )
        reply = talk.send(question, max_tokens=1000)  # runs the calls, until there is an answer

    for message in talk.messages:
        for call in message.get("tool_calls", []):
            print("call:", call["function"]["name"], call["function"]["arguments"])
        if message["role"] == "tool":
            print("result:", message["content"])
    print(reply.text)


if __name__ == "__main__":
    main()
