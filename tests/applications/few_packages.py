"""Chats with the model that it is given, and then asks for what needs another package.

With no model, it prints the packages that the manual lists for a chat. It needs no others itself.
"""

import asyncio
import re
import sys
import tempfile
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "guides" / "applications.md"


def listed():
    """The manual's table: the packages by what needs them."""
    section = PAGE.read_text("utf-8").partition("## With fewer packages")[2].partition("\n## ")[0]
    rows = re.findall(r"(?m)^\| (.+) \| (`.+) \|$", section)
    return {feature: re.findall(r"`([\w-]+)`", packages) for feature, packages in rows}


def module_of(package):
    return {"pillow": "PIL", "cffi": "_cffi_backend"}.get(package, package.replace("-", "_"))


def chat(llm):
    question, options = "What is the capital of France?", {"temperature": 0, "max_tokens": 8}
    text = llm.chat(question, **options).text
    assert "".join(chunk.text for chunk in llm.stream_chat(question, **options)) == text
    assert asyncio.run(llm.achat(question, **options)).text == text
    talk = llm.conversation("Be brief.", max_tokens=3, stop="\n\n", logprobs=2, thinking=False)
    talk.send("Hello")
    talk.send("Again", thinking=1)
    return text


def features(pl, llm, folder):
    def add(a: int, b: int) -> int:
        return a + b

    (folder / "config.json").write_text("{}")
    (folder / "model.safetensors").touch()
    return {
        "Saving a state or a conversation": lambda: llm.save_state(folder / "state", "Hello"),
        "`choices` and `regex`": lambda: llm.chat("Hello", choices=["a"]),
        "`schema`": lambda: asyncio.run(llm.achat("Hello", schema=bool)),
        "`tools`": lambda: llm.conversation(tools=[add]).send("Hello"),
        "Images and video": lambda: pl.Image(b"a file"),
        "Audio": lambda: pl.Audio(b"a file"),
        "`progress=True`": lambda: llm.chat_many(["Hello"], max_tokens=1, progress=True),
        "A repository's name as a source": lambda: __import__("pyllama.sources.hub"),
        "Safetensors models, and PEFT adapters": lambda: pl.Model(folder),
        "The command": lambda: __import__("pyllama.cli"),
    }


def main(model, template=None):
    import pyllama as pl

    with (
        pl.LLM(model, n_ctx=256, template=template) as llm,
        tempfile.TemporaryDirectory() as folder,
    ):
        text, table = chat(llm), listed()
        for feature, use in features(pl, llm, Path(folder)).items():
            try:
                use()
            except ModuleNotFoundError as error:
                assert error.name in map(module_of, table[feature]), (feature, error)
                assert error.name in str(error)
            else:
                raise AssertionError(f"{feature} needed no package")
        assert chat(llm) == text
    print(text)


if __name__ == "__main__":
    main(*sys.argv[1:]) if sys.argv[1:] else print(*listed()["Chat"], sep="\n")
