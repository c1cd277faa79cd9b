"""An `Embedder` behind LangChain's interface."""

from typing import Any, cast

from langchain_core.embeddings import Embeddings

from pyllama._base import checks
from pyllama._base.reprs import described
from pyllama.encoders.embedder import Embedder, PromptName
from pyllama.errors import InvalidArgumentError
from pyllama.sources import Source
from pyllama.sources.opening import Model


class PyllamaEmbeddings(Embeddings):
    """LangChain's embeddings. Queries and documents each get the model's own prompt, if it has one.

    Args:
        model: An `Embedder`, or a source from which to open one.
        truncate: Cut a text that is too long, in place of raising `ContextFullError`.
        **settings: Those of `Embedder`, for a source.
    """

    model: Embedder
    """What computes the vectors. Close it to free its memory."""

    def __init__(
        self, model: Embedder | Source | Model, *, truncate: bool = False, **settings: Any
    ) -> None:
        self._truncate = checks.boolean("truncate", truncate)
        if isinstance(model, Embedder) and settings:
            raise InvalidArgumentError(
                f"the Embedder is open already, so drop {', '.join(settings)}"
            )
        self.model = model if isinstance(model, Embedder) else Embedder(model, **settings)
        if self.model.pooling == "none":
            raise InvalidArgumentError("LangChain takes one vector for a text, so choose a pooling")

    def __repr__(self) -> str:
        return described(self, f"of {self.model!r}")

    def embed_documents(self, texts: list[str]) -> list[list[float]]:
        """Give a vector for each text. They are packed into shared steps."""
        rows = self.model.embed(_listed(texts), **self._keywords("document"))
        return cast(list[list[float]], rows.tolist())

    async def aembed_documents(self, texts: list[str]) -> list[list[float]]:
        """As `embed_documents`, in an event loop."""
        rows = await self.model.aembed(_listed(texts), **self._keywords("document"))
        return cast(list[list[float]], rows.tolist())

    def embed_query(self, text: str) -> list[float]:
        """Give the vector of a question."""
        [row] = self.model.embed([text], **self._keywords("query"))
        return cast(list[float], row.tolist())

    async def aembed_query(self, text: str) -> list[float]:
        """As `embed_query`, in an event loop."""
        [row] = await self.model.aembed([text], **self._keywords("query"))
        return cast(list[float], row.tolist())

    def _keywords(self, prompt: PromptName) -> dict[str, Any]:
        """Without a prompt of that name, the model's default one holds."""
        return {
            "prompt": prompt if self.model.prompts[prompt] else None,
            "truncate": self._truncate,
        }


def _listed(texts: list[str]) -> list[str]:
    return checks.items("texts", texts, "a list of strs")
