"""What PEFT's adapter_config.json says about the arithmetic, and whether the engine can honour it."""

import math
from typing import Any

import regex

from pyllama.errors import UnsupportedError
from pyllama.sources.settings import Settings

MERGE = "Merge it into its base model with PEFT's merge_and_unload, and load that"

_READ = {"peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"}
_READ |= {"init_lora_weights", "ensure_weight_tying", "target_parameters", "lora_B_layout"}
# The file of weights shows what came of these.
_CHOICE_OF_TENSORS = {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"}
_CHOICE_OF_TENSORS |= {"bias"}
_WITHOUT_EFFECT = {
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "task_type"),
    *("inference_mode", "lora_dropout", "fan_in_fan_out", "merge_weights", "runtime_config"),
    # These only go with a value of another key.
    *("megatron_core", "qalora_group_size"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
}
_NEEDS = {
    "use_dora": "DoRA rescales the model's own weights",
    "modules_to_save": "it replaces whole modules",
    "lora_bias": "it adds biases",
    "trainable_token_indices": "it replaces tokens' embeddings",
    "layer_replication": "it adds layers",
    "alora_invocation_tokens": "an activated LoRA applies to only some tokens",
}
# Others, such as PiSSA and OLoRA, take their first values out of the model's own weights.
_PLAIN_STARTS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")
_MATCH_SECONDS = 1.0
_UNSLOTH = "unsloth_"  # its keys only note how it trained


class LoraConfig:
    def __init__(self, settings: Settings) -> None:
        _require_plain_lora(settings)
        self._settings = settings
        self._ranks = _Patterns(settings, "rank_pattern")
        self._alphas = _Patterns(settings, "alpha_pattern")
        self._is_stabilized = settings.get("use_rslora", bool, False)
        self.ties_tables = settings.get("ensure_weight_tying", bool, False)
        self.base_name = settings.values.get("base_model_name_or_path")
        self._parameters = tuple(f".{name}" for name in settings.get("target_parameters", list, []))

    def target(self, module: str) -> str:
        """The name that patterns are matched with: a router's is that of its weight."""
        return f"{module}.weight" if f".{module}.weight".endswith(self._parameters) else module

    def require_usual_stacks(self) -> None:
        """The factors of stacked experts have been packed in other orders, with the same shapes."""
        settings = self._settings
        notes = (*settings.values, *settings.section("auto_mapping").values)
        unstated = "unstated" if any(key.startswith(_UNSLOTH) for key in notes) else "rank_major"
        if (layout := settings.get("lora_B_layout", str, unstated)) != "rank_major":
            raise UnsupportedError(
                f"{settings.where}: Unsloth's LoRAs of experts are supported only with a "
                f"lora_B_layout of 'rank_major', and here it is {layout:.80}. "
                "Merge it into its base model with Unsloth, and load that"
            )
        version = settings.get("peft_version", str, "")
        if [int(number) for number in regex.findall(r"\d{1,9}", version)[:3]] < [0, 19, 1]:
            raise UnsupportedError(
                f"{settings.where}: target_parameters on experts need a peft_version of 0.19.1 or "
                f"later. {MERGE}"
            )

    def rank(self, module: str) -> int:
        key = self._ranks.first_match(module)
        return self._settings.count("r", 8) if key is None else self._ranks.values.count(key)

    def scale(self, module: str) -> float:
        key, rank = self._alphas.first_match(module), self.rank(module)
        section, key = (self._settings, "lora_alpha") if key is None else (self._alphas.values, key)
        alpha: Any = section.values.get(key, 8)
        if type(alpha) not in (int, float) or not abs(alpha) < 2**64:
            raise section.error(f"{key} should be a finite number, not {alpha!r:.80}")
        return float(alpha / (math.sqrt(rank) if self._is_stabilized else rank))


class _Patterns:
    """Values for the modules whose names end in a regular expression."""

    def __init__(self, settings: Settings, name: str) -> None:
        self.values = settings.section(name)
        self._compiled = {}
        for key in self.values.values:
            # Counted repeats are unrolled, so a short pattern could take gigabytes to compile.
            if math.prod(int(n[:9]) or 1 for n in regex.findall(r"\{(\d+)", key)) > 1000:
                raise self.values.error(f"{key!r:.80} repeats too often to be a module's name")
            try:
                self._compiled[key] = regex.compile(rf"(.*\.)?({key})$")
            except (regex.error, RecursionError) as error:
                raise self.values.error(f"{key!r:.80} is no regular expression: {error}") from None

    def first_match(self, module: str) -> str | None:
        for key, pattern in self._compiled.items():
            try:
                if pattern.match(module, timeout=_MATCH_SECONDS):
                    return key
            except TimeoutError:
                raise self.values.error(f"{key!r:.80} takes too long to match") from None
        return None


def _require_plain_lora(settings: Settings) -> None:
    def refusal(key: str, reason: str, advice: str = MERGE) -> UnsupportedError:
        setting = f"{key}={settings.values[key]!r:.80}"
        return UnsupportedError(f"{settings.where}: {setting} is not supported: {reason}. {advice}")

    if settings.get("peft_type", str).upper() != "LORA":
        raise refusal("peft_type", "the engine applies only LORA")
    if str(settings.values.get("init_lora_weights")).lower() not in _PLAIN_STARTS:
        raise refusal("init_lora_weights", "it changes the model's own weights too")
    # PEFT adds variants often, each with a key that is off by default.
    for key in sorted(settings.values.keys() - _READ - _CHOICE_OF_TENSORS - _WITHOUT_EFFECT):
        if settings.values[key] and key in _NEEDS:
            raise refusal(key, _NEEDS[key])
        if settings.values[key] and not key.startswith(_UNSLOTH):
            advice = f"If it does not, remove the key. {MERGE.replace('Merge', 'Or else merge')}"
            raise refusal(key, "it may change the arithmetic", advice)
