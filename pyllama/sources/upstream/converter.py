"""One run of upstream's converter, in a child process."""

import json
import re
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from pyllama._base.progress import Report
from pyllama.core.native import engine
from pyllama.errors import ModelError
from pyllama.sources import architectures
from pyllama.sources.importer import sentence_model
from pyllama.sources.importer.plan import Metadata
from pyllama.sources.importer.safetensors_model import SafetensorsModel
from pyllama.sources.upstream import amendments, catalogue, child, staging

_PACKAGES = ("torch", "transformers", "sentencepiece")
_WRITTEN = re.compile(r"Writing: +(\d+)%")
_FAILURE = re.compile(r"ERROR:[\w.-]+:(.+)|([\w.]+(?:Error|Exception)\b.*)")
_NEVER_RUN = "pyllama never runs a model's code. Use a GGUF version of this model"


class Converter:
    def __init__(
        self, saved: SafetensorsModel, descriptions: Sequence[str], projector: bool
    ) -> None:
        _require_known(saved, projector)
        self._saved = saved
        self._descriptions = descriptions
        self._projector = projector
        self._options = [f"--model-name={amendments.model_name(saved)}"]
        self._extra_keys: Metadata = {}
        self.weight_files = saved.weight_files()
        if projector:
            self._options.append("--mmproj")
        else:
            amendments.require_computable(saved.config)
            self._follow_sentence_model()
            self._extra_keys |= amendments.implied_keys(saved.config)
        _require_packages(saved, projector)

    def write(self, destination: Path, kind: str, report: Report) -> None:
        scratch = destination.parent
        names = [*self._descriptions, *self.weight_files]
        staged = scratch / "staged" / self._saved.name  # it tells some models by their name
        staging.stage(self._saved, names, staged)
        amendments.restore_layer_names(staged)
        job = [str(engine.CONVERTER_DIR), json.dumps(self._changes(scratch)), str(staged)]
        job += ["--outtype", kind.lower(), "--outfile", "converted.gguf", *self._options]

        def follow(line: str) -> None:
            if match := _WRITTEN.match(line):
                report(int(match[1]) / 100)

        if output := child.run(job, scratch, follow, _environment(scratch)):
            raise self._failure(output)
        (scratch / "converted.gguf").replace(destination)
        report(1.0)

    def _changes(self, scratch: Path) -> dict[str, object]:
        """The keywords of `amend` in child_main."""
        changes: dict[str, object] = {"extra_keys": self._extra_keys}
        if self._projector:
            return changes
        if vocabulary := amendments.own_vocabulary(self._saved, scratch):
            (scratch / "vocabulary.json").write_text(json.dumps(vocabulary), encoding="utf-8")
            changes["vocabulary_file"] = "vocabulary.json"
        return changes | {"has_draft_head": amendments.has_draft_head(self._saved)}

    def _follow_sentence_model(self) -> None:
        """Upstream drops the modules of sentence-transformers, save for two kinds of model."""
        saved, kept = self._saved, []
        if architectures.is_qwen3_reranker(saved.config, saved.label):
            kept = ["LogitScore"]
        elif architectures.name(saved.config) == "Gemma3TextModel":
            kept = ["Dense"]
            self._options.append("--sentence-transformers-dense-modules")
            self.weight_files += sentence_model.dense_weight_files(saved)
        self._extra_keys = sentence_model.metadata(saved, "{arch}", kept)

    def _failure(self, output: list[str]) -> ModelError:
        matches = filter(None, map(_FAILURE.fullmatch, reversed(output)))
        reason = next((match[1] or match[2] for match in matches), output[-1])
        message = f"llama.cpp's converter failed on {self._saved.label}: {reason}"
        if staging.ships_code(self._saved):
            message += f"\nIt may need the code that comes with it, and {_NEVER_RUN}"
        return ModelError(message)


def _require_known(saved: SafetensorsModel, projector: bool) -> None:
    config = saved.config
    architecture = architectures.name(config)
    if projector and not catalogue.has_projector(config):
        raise config.error(f"the architecture {architecture} has no projector that can be imported")
    if not projector and not catalogue.has_model(config):
        advice = f"It needs its own code, and {_NEVER_RUN}" if "auto_map" in config else ""
        raise config.error(
            f"the architecture {architecture} cannot be imported: "
            f"llama.cpp {engine.version()} does not know it. {advice}".strip()
        )
    if not projector and staging.tokenizer_is_only_code(saved):
        raise ModelError(f"{saved.label} needs its own code to tokenize, and {_NEVER_RUN}")


def _require_packages(saved: SafetensorsModel, projector: bool) -> None:
    if missing := [package for package in _PACKAGES if find_spec(package) is None]:
        subject = f"the projector of {saved.label}" if projector else saved.label
        raise ModelError(
            f"{subject} has to go through llama.cpp's converter, which needs {', '.join(missing)}. "
            "Install pyllama-cffi with its [convert] extra: in its folder, "
            'run `pip install ".[convert]"`. Or use a GGUF version of this model'
        )


def _environment(scratch: Path) -> dict[str, str]:
    """A second line of defence: nothing is fetched, and transformers has nowhere to put code."""
    (no_folder := scratch / "no-code").touch()
    return {"HF_HUB_OFFLINE": "1", "HF_MODULES_CACHE": str(no_folder / "modules")}
