"""Turn each of the MESSAGES into a typed booking. The model can write nothing but a valid one."""

from typing import Literal

import click
from pydantic import BaseModel, Field

import pyllama as pl


class Booking(BaseModel):
    name: str = Field(max_length=40)
    guests: int = Field(ge=1, le=20)
    day: Literal["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]


# A small model learns more from an example than from being shown the schema.
SAMPLE = Booking(name="Mei", guests=6, day="Tuesday")
LESSON = [
    {"role": "system", "content": "Write each request for a table as JSON."},
    {"role": "user", "content": "Could we come on Tuesday? We are 6 guests. Regards, Mei"},
    {"role": "assistant", "content": SAMPLE.model_dump_json()},
]


@click.command(help=__doc__)
@click.argument("model")
@click.argument("messages", nargs=-1, required=True)
def main(model: str, messages: tuple[str, ...]) -> None:
    chats = [[*LESSON, {"role": "user", "content": message}] for message in messages]
    with pl.LLM(model, n_ctx=1024, progress=True) as llm:
        options = {"temperature": 0, "thinking": False, "show_schema": False}
        for reply in llm.chat_many(chats, schema=Booking, **options):
            print(repr(reply.value))


if __name__ == "__main__":
    main()
