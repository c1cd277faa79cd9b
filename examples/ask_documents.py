"""Answer a QUESTION from the .txt and .md files in a FOLDER: embed, rerank, answer."""

from collections.abc import Iterator
from pathlib import Path

import click

import pyllama as pl

CANDIDATES = 20  # embeddings are quick, and narrow the search to these
EXCERPTS = 3  # the reranker is slower and better, and picks these


def documents(folder: Path) -> Iterator[tuple[Path, str]]:
    for path in sorted(folder.rglob("*")):
        if path.suffix.lower() in (".txt", ".md") and path.is_file():
            try:
                yield path.relative_to(folder), path.read_text("utf-8-sig").strip()
            except UnicodeDecodeError:
                raise click.ClickException(f"{path} is not UTF-8: save it as that") from None


def search(
    folder: Path, question: str, embedder: pl.Embedder, reranker: pl.Reranker
) -> list[tuple[Path, str]]:
    passages = [
        (path, passage)
        for path, text in documents(folder)
        if text
        for passage in embedder.split(text, tokens=128, overlap=16, prompt="document")
    ]
    if not passages:
        raise click.ClickException(f"{folder} has no .txt or .md file with text in it")
    rows = embedder.embed([text for _, text in passages], prompt="document", progress=True)
    likeness = rows @ embedder.embed(question, prompt="query")
    candidates = [passages[index] for index in (-likeness).argsort()[:CANDIDATES]]
    ranking = reranker.rank(question, [text for _, text in candidates], top=EXCERPTS)
    return [candidates[ranked.index] for ranked in ranking]


@click.command(help=__doc__)
@click.argument("model")
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("question")
@click.option("--embedder", default="sentence-transformers/all-MiniLM-L6-v2", show_default=True)
@click.option("--reranker", default="cross-encoder/ms-marco-MiniLM-L6-v2", show_default=True)
def main(model: str, folder: Path, question: str, embedder: str, reranker: str) -> None:
    with pl.Embedder(embedder) as embedding, pl.Reranker(reranker) as reranking:
        found = search(folder, question, embedding, reranking)

    excerpts = "\n\n".join(text for _, text in found)
    prompt = f"{excerpts}\n\nAnswer in one sentence, from the text above: {question}"
    with pl.LLM(model, n_ctx=2048, parallel=1, progress=True) as llm:
        for chunk in llm.stream_chat(prompt, temperature=0, max_tokens=200, thinking=False):
            print(chunk.text, end="", flush=True)
    print("\nSources:", ", ".join(dict.fromkeys(str(path) for path, _ in found)))


if __name__ == "__main__":
    main()
