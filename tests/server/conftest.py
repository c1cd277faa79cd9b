import pytest
from encoders.tiny_heads import bert, bert_head
from serving import Directed, running
from support import EXACT
from tiny_projectors import tiny_projector

import pyllama as pl
from pyllama.server import create_app

NAMES = {"llm_name": "org/chat", "embedder_name": "embed", "reranker_name": "rank"}


@pytest.fixture(scope="session")
def served_models():
    with (
        Directed(projector=tiny_projector("vision")) as llm,
        pl.Embedder(bert(), query_prompt="tide gate: ", **EXACT) as embedder,
        pl.Reranker(bert_head(), **EXACT) as reranker,
    ):
        yield {"llm": llm, "embedder": embedder, "reranker": reranker}


@pytest.fixture
def llm(served_models):
    llm = served_models["llm"]
    llm.sampler, llm.streams = None, []
    return llm


@pytest.fixture(scope="session")
def shared_server(served_models):
    with running(create_app(**served_models, **NAMES)) as server:
        yield server


@pytest.fixture
def server(shared_server, llm):
    return shared_server


@pytest.fixture
def client(server):
    return server.openai
