"""The CUDA toolkit that the [cuda] extra brings. Without it, CMake looks for the system's."""

import os
import re
import shutil
import sys
from pathlib import Path

from pyllama._base import child
from pyllama.errors import BackendError

_LIBRARIES = ("cudart", "cublasLt", "cublas")  # each needs the ones before it
_OLDEST = {12: (525, 5.0), 13: (580, 7.5)}  # by toolkit: the driver, and the compute capability


def require_suited_cards() -> None:
    """Before a build that takes an hour. CUDAARCHS says that it is for other cards."""
    nvcc = _own_nvcc() or shutil.which("nvcc")
    if "CUDAARCHS" in os.environ or not nvcc or not (smi := shutil.which("nvidia-smi")):
        return
    version = " ".join(child.run([nvcc, "--version"], seconds=60).lines)
    release = re.search(r"release (\d+)", version)
    toolkit = int(release[1]) if release else 0
    if toolkit not in _OLDEST:
        return
    oldest_driver, oldest_card = _OLDEST[toolkit]
    query = "--query-gpu=name,driver_version,compute_cap"
    answer = child.run([smi, query, "--format=csv,noheader"], seconds=60)
    cards = re.findall(r"(?m)^(.+), (\d+)[.\d]*, (\d+\.\d+)$", "\n".join(answer.lines))
    if not cards:
        raise BackendError(
            f"the NVIDIA driver does not work, or is too old: of nvidia-smi, {answer}"
        )
    for name, driver, capability in cards:
        if float(capability) < oldest_card:
            raise BackendError(
                f"{name} has compute capability {capability}, and CUDA {toolkit} needs {oldest_card}: "
                "use the vulkan backend or an older toolkit, or name your other cards in CUDAARCHS"
            )
        if int(driver) < oldest_driver:
            raise BackendError(
                f"the NVIDIA driver is {driver}, and CUDA {toolkit} needs {oldest_driver}: "
                "update it, or use the vulkan backend or an older toolkit"
            )


def definitions(links: Path) -> dict[str, Path]:
    """PyPI's layout has no unversioned names, so CMake gets a tree of links."""
    if not (nvcc := _own_nvcc()):
        return {}
    toolkit = nvcc.parents[1]
    if nvcc.suffix != ".exe":
        shutil.rmtree(links, ignore_errors=True)
        (links / "lib").mkdir(parents=True)
        (links / "lib64").symlink_to("lib")  # nvcc 13.0 looks in this, and 13.3 in the other
        (links / "bin").mkdir()  # not itself a link, since nvcc looks in bin/..
        for path in (toolkit / "include", toolkit / "nvvm", *(toolkit / "bin").iterdir()):
            (links / path.relative_to(toolkit)).symlink_to(path)
        for library in (toolkit / "lib").glob("lib*"):
            stem, so, _ = library.name.partition(".so")
            for name in {library.name, stem + so}:
                (links / "lib" / name).symlink_to(library)
        toolkit = links
    return {"CUDAToolkit_ROOT": toolkit, "CMAKE_CUDA_COMPILER": toolkit / "bin" / nvcc.name}


def libraries() -> list[Path]:
    """To open before the plugin, which outlives the environment that it was built in."""
    found = (
        _find(f"lib/lib{name}.so.13") or _find(f"bin/**/{name}64_13.dll") for name in _LIBRARIES
    )
    return [path for path in found if path]


def _own_nvcc() -> Path | None:
    return _find("bin/nvcc") or _find("bin/nvcc.exe")


def _find(pattern: str) -> Path | None:
    roots = (Path(entry, "nvidia", "cu13") for entry in sys.path if Path(entry).is_absolute())
    return next((path for root in roots for path in root.glob(pattern)), None)
