import pytest
from huggingface_hub import constants, hf_api
from sources.references.tiny_checkpoints import write_checkpoint
from stand_in_hub import StandInHub


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    """The folder of imported models, which is each test's own."""
    monkeypatch.setenv("PYLLAMA_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "models"


@pytest.fixture
def checkpoint(tmp_path):
    return write_checkpoint(tmp_path / "tiny")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A hub on loopback with a cold cache, for this process and its children."""
    server = StandInHub()
    cache = str(tmp_path / "hub")
    for name, value in {
        "HF_ENDPOINT": server.url,
        "HF_HUB_CACHE": cache,
        "HF_HUB_OFFLINE": "0",
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "no_proxy": "127.0.0.1",
    }.items():
        monkeypatch.setenv(name, value)
    # The client has already read the environment.
    template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", cache)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(hf_api.api, "endpoint", server.url)
    yield server
    server.stop()
