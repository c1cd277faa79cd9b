"""A safetensors checkpoint becomes a GGUF file, with no torch and none of the checkpoint's code."""

from pathlib import Path

from pyllama._progress import Report
from pyllama.sources.importer import families, probe, sampling, sentence_model, vocabulary, writer
from pyllama.sources.importer.checkpoint import Checkpoint
from pyllama.sources.importer.plan import Metadata


class Importer:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._plan = families.plan(checkpoint.config)
        architecture = str(self._plan.metadata["general.architecture"])
        self._model: Metadata = {
            **self._plan.metadata,
            "general.type": "model",
            "general.name": checkpoint.name,
            **sampling.recommendations(checkpoint),
            **sentence_model.metadata(checkpoint, architecture),
        }
        self._vocabulary = vocabulary.read(checkpoint, self._plan.vocabulary_size)
        self.weight_files = checkpoint.weight_files()

    def write(self, destination: Path, kind: str, report: Report) -> None:
        tensors = self._plan.bind(self._checkpoint.tensors(), self._checkpoint.label)
        scratch = destination.with_name("probe.gguf")
        metadata = self._model | probe.agreeing_vocabulary(self._vocabulary, self._model, scratch)
        writer.write(destination, metadata, tensors, kind, report)
