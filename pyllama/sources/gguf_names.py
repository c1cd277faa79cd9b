"""What the names of GGUF files say: their quantization, their shards, and which to prefer."""

import re
from collections.abc import Iterable, Sequence
from pathlib import PurePosixPath

from pyllama.errors import ModelError

PREFERENCE = (
    *("Q4_K_M", "Q4_K_S", "Q4_K_XL", "IQ4_XS", "IQ4_NL", "Q4_0", "MXFP4"),
    *("Q5_K_M", "Q5_K_S", "Q6_K", "Q8_0", "F16", "BF16", "F32"),
)

_SHARD = re.compile(r"(?P<stem>.+)-\d{5}-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE)
_KIND = re.compile(
    r"(?<![A-Z0-9])(?:UD-)?"
    r"([IT]?Q\d(?:_(?:\d|K|XXS|XS|S|M|L|XL|NL))*|BF16|FP?16|FP?32|MXFP4|NVFP4)"
    r"(?![A-Z0-9])"
)
# Projectors and draft heads are GGUF files too, but no models by themselves. In capitals and inside a
# name, as in Qwen-MTP-Q4_K_M.gguf, the word says that a whole model has such a head.
_HEADS = "(mtp|dflash|eagle3|dspark)"
_COMPANION = re.compile(rf"(?i:mmproj[^/]*$|(^|/){_HEADS}[-/])|{_HEADS}-[^/]*$")


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def is_projector(name: str) -> bool:
    return is_gguf(name) and "mmproj" in PurePosixPath(name).name.lower()


def is_mtp_head(name: str) -> bool:
    return is_gguf(name) and PurePosixPath(name).name.lower().startswith("mtp-")


def shards(name: str) -> list[str]:
    """Every file of the model that `name` is a part of, in order."""
    match = _SHARD.fullmatch(name)
    if match is None:
        return [name]
    stem, count, suffix = match.groups()
    return [f"{stem}-{n:05}-of-{count}{suffix}" for n in range(1, int(count) + 1)] or [name]


def models(names: Iterable[str]) -> list[str]:
    """The models among these files, each by the name of its first shard."""
    files = (name for name in names if is_gguf(name))
    return sorted({shards(f)[0] for f in files if not (_COMPANION.search(f) or _is_matrix(f))})


def _is_matrix(name: str) -> bool:
    """An importance matrix, and not a model that was quantized with one."""
    own = PurePosixPath(name).name
    return "imatrix" in own.lower() and "Q" not in (kind_of(own) or "")


def kind_of(name: str) -> str | None:
    """The quantization that a file's name, or else its folder's, spells out."""
    kinds: list[str] = _KIND.findall(name.upper())
    return re.sub("^FP", "F", kinds[-1]) if kinds else None


def title_of(name: str) -> str:
    """A file's name less its quantization: the same for a model's versions and companions."""
    stem = _SHARD.sub(r"\g<stem>\g<suffix>", PurePosixPath(name).name).upper()
    return re.sub(r"\.GGUF$|MMPROJ|^MTP-|[\W_]", "", _KIND.sub("", stem))


def choose(candidates: Sequence[str], kind: str | None, where: str) -> str:
    """The one model of this kind, or of the most preferred kind."""
    if kind is None:
        present = {kind_of(name) for name in candidates}
        kind = next((preferred for preferred in PREFERENCE if preferred in present), None)
    matches = candidates if kind is None else of_kind(candidates, kind)
    if not matches:
        there = sorted({kind_of(name) or name for name in candidates})
        raise ModelError(f"{where} has no {kind} file. It has: {', '.join(there)}")
    if len(matches) > 1:
        matches = _without_split_copies(matches)
    if len(matches) > 1:
        raise several_models(matches, where)
    return matches[0]


def of_kind(candidates: Sequence[str], kind: str) -> list[str]:
    """Those that have it as a whole tag, as upstream finds them, or else as their quantization."""
    tag = re.compile(rf"(^|[-./])(?<!UD-){re.escape(kind)}[-.]", re.IGNORECASE)
    tagged = [name for name in candidates if tag.search(name)]
    if not _KIND.fullmatch(kind):
        return tagged
    alike = [name for name in candidates if kind_of(name) == kind_of(kind)]
    exact = [name for name in alike if name in tagged]
    return exact if exact or kind.startswith("UD-") else alike


def several_models(names: Iterable[str], where: str) -> ModelError:
    return ModelError(f"{where} holds several models. Name one of its files: {', '.join(names)}")


def _without_split_copies(names: Sequence[str]) -> list[str]:
    """Some publishers offer the same model both whole and in shards."""
    whole = {title_of(name) for name in names if not _SHARD.fullmatch(name)}
    return [name for name in names if not (_SHARD.fullmatch(name) and title_of(name) in whole)]
