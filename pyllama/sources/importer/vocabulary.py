"""A safetensors model's tokenizer, as the metadata that the engine tokenizes with."""

from collections.abc import Callable

from pyllama.errors import ModelError
from pyllama.sources.importer import chat_templates, probe, sentence_model
from pyllama.sources.importer.plan import Metadata
from pyllama.sources.importer.safetensors_model import SafetensorsModel
from pyllama.sources.importer.tokenization import bpe, specials, unigram, wordpiece
from pyllama.sources.importer.tokenization.tokens import Converted, TokenizerFiles
from pyllama.sources.settings import Settings

_ALGORITHMS: dict[str, Callable[[TokenizerFiles], Converted]] = {
    "BPE": bpe.convert,
    "WordPiece": wordpiece.convert,
    "Unigram": unigram.convert,
}


def read(saved: SafetensorsModel, size: int) -> probe.Vocabulary:
    config = saved.settings("tokenizer_config.json")
    try:
        return _convert(saved, TokenizerFiles(_spec(saved, config), config, size))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ModelError(f"{saved.label}: its tokenizer is damaged ({error!r})") from error


def _spec(saved: SafetensorsModel, config: Settings) -> Settings:
    if saved.has("tokenizer.json"):
        return saved.settings("tokenizer.json")
    if saved.has("vocab.txt") and wordpiece.is_stock(config):
        return wordpiece.spec_from_list(saved, config)
    raise ModelError(
        f"{saved.label} has no tokenizer.json. "
        "In transformers, AutoTokenizer's save_pretrained writes one"
    )


def _convert(saved: SafetensorsModel, tokenizer: TokenizerFiles) -> probe.Vocabulary:
    spec = tokenizer.spec
    if (algorithm := _algorithm(spec.section("model"))) not in _ALGORITHMS:
        raise spec.error(f"it is a {algorithm} tokenizer, and not one of {', '.join(_ALGORITHMS)}")
    conversion = _ALGORITHMS[algorithm](tokenizer)
    values = conversion.values | specials.read(tokenizer, saved.config, conversion.texts)
    composes = any(step["type"] == "NFC" for step in tokenizer.normalizers)
    if composes or algorithm == "BPE":  # where silence would leave it to a guess
        values["normalizer.nfc"] = composes
    if sentence_model.wants_lower_case(saved) and not values.get("normalizer.lowercase"):
        raise spec.error(
            "it keeps capitals, so do_lower_case of sentence-transformers would be lost"
        )
    return probe.Vocabulary(
        where=spec.where,
        metadata=_prefixed(values) | chat_templates.metadata(saved),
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
