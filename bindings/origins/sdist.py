"""Reads the engine out of another project's source distribution, and runs none of it."""

import re
import tarfile
from pathlib import Path, PurePosixPath

from bindings import BuildError
from bindings.pin import COMMIT, Pin


class Archive:
    def __init__(self, tar: tarfile.TarFile) -> None:
        self._tar = tar
        # An sdist has one folder at its top. Links are left out, since they could lead anywhere.
        self._files = {
            PurePosixPath(*PurePosixPath(member.name).parts[1:]): member
            for member in tar
            if member.isfile()
        }

    def engine_folder(self) -> str:
        folders = [path.parents[1] for path in self._files if path.match("include/llama.h")]
        if not folders:
            raise BuildError("The archive holds no llama.cpp: it has no include/llama.h.")
        return str(min(folders, key=lambda folder: len(folder.parts)))

    def commit(self, folder: str) -> str | None:
        """Known if `folder` is a submodule, and git's records were packed with it."""
        head = PurePosixPath(".git", "modules", folder, "HEAD")
        text = self._read(head).decode(errors="replace").strip() if head in self._files else ""
        return text if re.fullmatch(COMMIT, text) else None

    def unpack(self, folder: str, pin: Pin, tree: Path) -> None:
        for name in self._files:
            if name.is_relative_to(folder) and pin.needs(path := name.relative_to(folder)):
                # Windows reads a backslash as a separator, and a colon as naming a drive.
                if ".." in path.parts or {"\\", ":"} & set(str(path)):
                    raise BuildError(f"The archive's {name} leads out of its folder.")
                (tree / path).parent.mkdir(parents=True, exist_ok=True)
                (tree / path).write_bytes(self._read(name))

    def _read(self, name: PurePosixPath) -> bytes:
        content = self._tar.extractfile(self._files[name])
        assert content, "only plain files are listed"
        return content.read()
