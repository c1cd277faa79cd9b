import pytest

from pyllama._base import machine


@pytest.fixture
def container(tmp_path, monkeypatch):
    """Makes the process seem to be in a control group, given the files under /sys/fs/cgroup."""
    root = tmp_path / "root"
    monkeypatch.setattr(machine, "_ROOT", root)

    def enter(files, membership="0::/"):
        paths = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
        for name, text in {"proc/self/cgroup": membership, **paths}.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(f"{text}\n")

    return enter
