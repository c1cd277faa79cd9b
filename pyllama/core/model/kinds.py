"""What a model's file says that it is for."""

from pyllama.core.model.model import ModelFile, loaded
from pyllama.core.model.settings import Pooling
from pyllama.errors import UnsupportedError

_POOLINGS: dict[object, Pooling] = {1: "mean", 2: "cls", 3: "last"}


def setting(model: ModelFile, key: str) -> object:
    return model.metadata.get(f"{model.architecture}.{key}")


def own_pooling(model: ModelFile, key: str = "pooling_type") -> Pooling | None:
    """The pooling that makes embeddings, if the file names one."""
    value = setting(model, key)
    return _POOLINGS.get(value) if isinstance(value, int) else None


def is_causal(model: ModelFile) -> bool:
    return setting(model, "attention.causal") is not False


def has_head(model: ModelFile) -> bool:
    """Elsewhere than in Jina's BERT, `cls` is only a head's first layer."""
    only_layer = "cls.weight" if model.architecture == "jina-bert-v2" else "cls.output.weight"
    return only_layer in loaded(model).header.tensors


def labels_of(model: ModelFile) -> tuple[str, ...]:
    labels = setting(model, "classifier.output_labels")
    return tuple(map(str, labels)) if isinstance(labels, list) and labels else ("LABEL_0",)


def ranks(model: ModelFile) -> bool:
    """Whether the head gives a score: one logit, or those of a yes and a no."""
    labels = labels_of(model)
    return has_head(model) and (len(labels) == 1 or sorted(labels) == ["no", "yes"])


def advice(model: ModelFile) -> str:
    """What the model is, and the class that takes it."""
    if ranks(model):
        return "is a reranker: use Reranker"
    if has_head(model):
        return f"is a classifier with {len(labels_of(model))} labels: use Classifier"
    if own_pooling(model):
        return "is an embedding model: use Embedder"
    pooled = "Embedder with pooling='mean', 'cls', 'last' or 'none'"
    if is_causal(model):
        return f"generates text: use LLM, or {pooled}"
    return f"is an encoder that names no pooling: use {pooled}"


def wrong_kind(model: ModelFile, needs: str) -> UnsupportedError:
    return UnsupportedError(f"{needs}, and {model.path.name} {advice(model)}")
