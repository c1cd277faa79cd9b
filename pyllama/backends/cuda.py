"""The CUDA toolkit that the [cuda] extra brings. Without it, CMake looks for the system's."""

import shutil
import sys
from pathlib import Path

_LIBRARIES = ("cudart", "cublasLt", "cublas")  # each needs the ones before it


def definitions(links: Path) -> dict[str, Path]:
    """PyPI's layout has no lib64 and no unversioned names, so CMake gets a tree of links."""
    if not (nvcc := _find("bin/nvcc") or _find("bin/nvcc.exe")):
        return {}
    toolkit = nvcc.parents[1]
    if nvcc.suffix != ".exe":
        shutil.rmtree(links, ignore_errors=True)
        (links / "lib64").mkdir(parents=True)
        (links / "bin").mkdir()  # not itself a link, since nvcc looks in bin/..
        for path in (toolkit / "include", toolkit / "nvvm", *(toolkit / "bin").iterdir()):
            (links / path.relative_to(toolkit)).symlink_to(path)
        for library in (toolkit / "lib").glob("lib*"):
            stem, so, _ = library.name.partition(".so")
            for name in {library.name, stem + so}:
                (links / "lib64" / name).symlink_to(library)
        toolkit = links
    return {"CUDAToolkit_ROOT": toolkit, "CMAKE_CUDA_COMPILER": toolkit / "bin" / nvcc.name}


def libraries() -> list[Path]:
    """To open before the plugin, which outlives the environment that it was built in."""
    found = (
        _find(f"lib/lib{name}.so.13") or _find(f"bin/**/{name}64_13.dll") for name in _LIBRARIES
    )
    return [path for path in found if path]


def _find(pattern: str) -> Path | None:
    roots = (Path(entry, "nvidia", "cu13") for entry in sys.path if Path(entry).is_absolute())
    return next((path for root in roots for path in root.glob(pattern)), None)
