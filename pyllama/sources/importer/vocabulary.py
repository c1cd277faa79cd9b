"""A checkpoint's tokenizer, as the metadata that the engine tokenizes with."""

from collections.abc import Callable

from pyllama.errors import ModelError
from pyllama.sources.importer import chat_templates, probe, sentence_model
from pyllama.sources.importer.checkpoint import Checkpoint
from pyllama.sources.importer.plan import Metadata
from pyllama.sources.importer.tokenization import bpe, specials, unigram, wordpiece
from pyllama.sources.importer.tokenization.tokens import Conversion, Tokenizer
from pyllama.sources.settings import Settings

_ALGORITHMS: dict[str, Callable[[Tokenizer], Conversion]] = {
    "BPE": bpe.convert,
    "WordPiece": wordpiece.convert,
    "Unigram": unigram.convert,
}


def read(checkpoint: Checkpoint, size: int) -> probe.Vocabulary:
    config = checkpoint.settings("tokenizer_config.json")
    try:
        return _convert(checkpoint, Tokenizer(_spec(checkpoint, config), config, size))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ModelError(f"{checkpoint.label}: its tokenizer is damaged ({error!r})") from error


def _spec(checkpoint: Checkpoint, config: Settings) -> Settings:
    if checkpoint.has("tokenizer.json"):
        return checkpoint.settings("tokenizer.json")
    if checkpoint.has("vocab.txt") and wordpiece.is_stock(config):
        return wordpiece.spec_from_list(checkpoint, config)
    raise ModelError(
        f"{checkpoint.label} has no tokenizer.json. "
        "In transformers, AutoTokenizer's save_pretrained writes one"
    )


def _convert(checkpoint: Checkpoint, tokenizer: Tokenizer) -> probe.Vocabulary:
    spec = tokenizer.spec
    if (algorithm := _algorithm(spec.section("model"))) not in _ALGORITHMS:
        raise spec.error(f"it is a {algorithm} tokenizer, and not one of {', '.join(_ALGORITHMS)}")
    conversion = _ALGORITHMS[algorithm](tokenizer)
    values = conversion.values | specials.read(tokenizer, checkpoint.config, conversion.texts)
    composes = any(step["type"] == "NFC" for step in tokenizer.normalizers)
    if composes or algorithm == "BPE":  # where silence would leave it to a guess
        values["normalizer.nfc"] = composes
    if sentence_model.wants_lower_case(checkpoint) and not values.get("normalizer.lowercase"):
        raise spec.error(
            "it keeps capitals, so do_lower_case of sentence-transformers would be lost"
        )
    return probe.Vocabulary(
        where=spec.where,
        metadata=_prefixed(values) | chat_templates.metadata(checkpoint),
        variants=[_prefixed(variant) for variant in conversion.variants],
        expected=conversion.expected,
    )


def _algorithm(model: Settings) -> str:
    """Old files do not name it."""
    if "merges" in model:
        implied = "BPE"
    else:
        implied = "Unigram" if isinstance(model.values.get("vocab"), list) else "WordPiece"
    return model.get("type", str, implied)


def _prefixed(values: Metadata) -> Metadata:
    return {f"tokenizer.ggml.{key}": value for key, value in values.items()}
