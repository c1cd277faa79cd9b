"""A safetensors checkpoint becomes a GGUF file, with no torch and none of the checkpoint's code."""

from pathlib import Path

from pyllama._progress import Progress, reporting
from pyllama.core.quantize import KINDS, quantize_file
from pyllama.errors import ModelError
from pyllama.sources.importer import families, probe, sampling, sentence_model, vocabulary, writer
from pyllama.sources.importer.checkpoint import Checkpoint
from pyllama.sources.importer.plan import Metadata


class Importer:
    """One import. Making it checks all that it can without the weights, which may come later."""

    def __init__(self, folder: Path, label: str, kind: str) -> None:
        kinds = {*writer.KINDS, *KINDS}
        if kind not in kinds:
            known = ", ".join(sorted(kinds))
            raise ModelError(f"{label} cannot be imported as {kind}. The choices are: {known}")
        self._kind = kind
        self._checkpoint = Checkpoint(folder, label)
        self._plan = families.plan(self._checkpoint.config)
        self._embedding = self._embedding_metadata()
        self._vocabulary = vocabulary.read(self._checkpoint, self._plan.vocabulary_size)
        self.weight_files = self._checkpoint.weight_files()

    def write(self, destination: Path, progress: Progress) -> None:
        """Write the model. Its folder is used for scratch files, which the caller removes."""
        label = self._checkpoint.label
        is_direct = self._kind in writer.KINDS
        kind, path = self._kind, destination
        if not is_direct:
            kind, path = "F16", destination.with_name("unquantized.gguf")

        with reporting(progress, f"Importing {Path(label).name}") as report:
            report(0.0)
            tensors = self._plan.bind(self._checkpoint.tensors(), label)
            metadata = self._metadata(destination.with_name("probe.gguf"))
            share = 1.0 if is_direct else 0.5
            writer.write(path, metadata, tensors, kind, lambda done: report(done * share))
            if not is_direct:
                quantize_file(path, destination, self._kind)
                report(1.0)

    def _embedding_metadata(self) -> Metadata:
        found = sentence_model.metadata(self._checkpoint)
        if (pooling := sentence_model.pooling(self._checkpoint)) is not None:
            found[f"{self._plan.metadata['general.architecture']}.pooling_type"] = int(pooling)
        return found

    def _metadata(self, scratch: Path) -> Metadata:
        model: Metadata = {
            **self._plan.metadata,
            **self._embedding,
            "general.type": "model",
            "general.name": Path(self._checkpoint.label).name.encode(errors="replace").decode(),
            **sampling.recommendations(self._checkpoint),
        }
        return model | probe.agreeing_vocabulary(self._vocabulary, model, scratch)
