"""XLM-RoBERTa and RoBERTa, which differ only in their tokenizers."""

from pyllama.sources.importer.families import bert, encoder
from pyllama.sources.importer.plan import ImportPlan
from pyllama.sources.settings import Settings

_HEAD = encoder.HeadLayers("classifier.dense", "tanh", "classifier.out_proj")


def plan(config: Settings) -> ImportPlan:
    # They count positions from just past the padding token's id, and the engine from 0.
    first_position = config.get("pad_token_id", int, 1) + 1
    if not 0 < first_position < config.count("max_position_embeddings", 512):
        raise config.error("pad_token_id does not fit max_position_embeddings")
    return bert.plan(config, _HEAD, first_position)
