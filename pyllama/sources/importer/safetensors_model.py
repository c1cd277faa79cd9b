"""A safetensors folder, in the layout that transformers saves."""

from pathlib import Path

from pyllama.errors import ModelError
from pyllama.sources.importer import safetensors
from pyllama.sources.importer.safetensors import StoredTensor
from pyllama.sources.layout import INDEX, WHOLE
from pyllama.sources.settings import Settings, read_json, read_text


class SafetensorsModel:
    def __init__(self, folder: Path, label: str) -> None:
        self.folder = folder
        self.label = label
        self.name = Path(label).name.encode(errors="replace").decode()
        self.config = self.settings("config.json")

    def has(self, name: str) -> bool:
        return (self.folder / name).is_file()

    def text(self, name: str) -> str:
        return read_text(self.folder / name, self._where(name))

    def settings(self, name: str) -> Settings:
        """One of its JSON files. One that is not there is empty."""
        if not self.has(name):
            return Settings({}, self._where(name))
        return Settings.read(self.folder / name, self._where(name))

    def settings_list(self, name: str) -> list[Settings]:
        """The same, for a file that holds a list of objects."""
        where = self._where(name)
        entries = read_json(self.folder / name, where) if self.has(name) else []
        if not isinstance(entries, list) or not all(isinstance(e, dict) for e in entries):
            raise ModelError(f"{where} does not hold a list of JSON objects")
        return [Settings(entry, where) for entry in entries]

    def weight_files(self) -> list[str]:
        if self.has(WHOLE) or not self.has(INDEX):
            return [WHOLE]
        shards = self.settings(INDEX).section("weight_map")
        names = sorted({shards.get(tensor, str) for tensor in shards.values})
        if not names or any(name != f"{Path(name).stem}.safetensors" for name in names):
            raise shards.error("it should name safetensors files in the model's own folder")
        return names

    def tensors(self) -> dict[str, StoredTensor]:
        tensors: dict[str, StoredTensor] = {}
        for name in self.weight_files():
            if not self.has(name):
                raise ModelError(f"{self.label} is missing the shard {name}")
            tensors |= safetensors.read_header(self.folder / name, self._where(name))
        return tensors

    def _where(self, name: str) -> str:
        return f"{self.label}/{name}"
