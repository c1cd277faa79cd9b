"""A safetensors model becomes a GGUF file, with no torch and none of the model's code."""

from pathlib import Path

from pyllama._base.progress import Report
from pyllama.sources.importer import families, probe, sampling, sentence_model, vocabulary, writer
from pyllama.sources.importer.plan import Metadata
from pyllama.sources.importer.safetensors_model import SafetensorsModel


class Importer:
    def __init__(self, saved: SafetensorsModel) -> None:
        self._saved = saved
        self._plan = families.plan(saved.config)
        architecture = str(self._plan.metadata["general.architecture"])
        self._model: Metadata = {
            **self._plan.metadata,
            "general.type": "model",
            "general.name": saved.name,
            **sampling.recommendations(saved),
            **sentence_model.metadata(saved, architecture),
        }
        self._vocabulary = vocabulary.read(saved, self._plan.vocabulary_size)
        self.weight_files = saved.weight_files()

    def write(self, destination: Path, kind: str, report: Report) -> None:
        tensors = self._plan.bind(self._saved.tensors(), self._saved.label)
        scratch = destination.with_name("probe.gguf")
        metadata = self._model | probe.agreeing_vocabulary(self._vocabulary, self._model, scratch)
        writer.write(destination, metadata, tensors, kind, report)
