"""Whether low confidence picks out a model's errors, on sentences that people have labelled.

Each line of the file is a sentence, a tab, and 1 for positive or 0 for negative, as in SST-2.
"""

import argparse
from pathlib import Path
from typing import Literal

import numpy as np
import pydantic

import pyllama as pl


class Review(pydantic.BaseModel):
    sentiment: Literal["negative", "positive"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct:Q4_K_M")
    parser.add_argument("--rows", type=int, default=400)
    options = parser.parse_args()
    rows = [line.split("\t") for line in options.file.read_text("utf-8").splitlines()][
        : options.rows
    ]
    with pl.LLM(options.model, n_ctx=512, parallel=8, progress=True) as llm:
        prompts = [f"What is the sentiment of this film review?\n{text}" for text, _ in rows]
        replies = llm.chat_many(
            prompts, schema=Review, confidence=True, temperature=0, progress=True
        )
    sure = np.array([reply.confidence["/sentiment"] for reply in replies])
    wrong = np.array([reply.value.sentiment == "positive" for reply in replies])
    wrong ^= np.array([label == "1" for _, label in rows])
    for quarter in np.array_split(np.argsort(sure), 4):
        low, high = sure[quarter].min(), sure[quarter].max()
        print(f"{low:.2f} to {high:.2f}: {wrong[quarter].sum()} of {len(quarter)} are wrong")


if __name__ == "__main__":
    main()
