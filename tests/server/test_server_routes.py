"""Completions, embeddings, reranking, tokens, models and metrics."""

import numpy as np
import openai
import pytest
from fastapi import FastAPI
from prometheus_client import REGISTRY
from prometheus_client.parser import text_string_to_metric_families
from serving import BRIEF, CHAT, Directed, error_of, events_of, running
from support import EXACT, TOLERANCE, fresh_logprobs
from tiny_models import tiny_model

import pyllama as pl
from pyllama.server import create_app

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word for completions

GREEDY = {"temperature": 0, "max_tokens": 3}
TEXTS = ["tide ferry gate", "bread oven", "salt dawn rope hill"]


def test_each_form_of_prompt(client, llm):
    texts = ["Once upon", "The end"]
    tokens = [llm.model.vocab.encode(text) for text in texts]
    expected = [reply.text for reply in llm.complete_many(texts, **GREEDY)]
    for prompt, wanted in [
        (texts[0], expected[:1]),
        (tokens[0], expected[:1]),
        (texts, expected),
        (tokens, expected),
    ]:
        answer = client.completions.create(model="m", prompt=prompt, n=2, best_of=2, **GREEDY)
        assert [(c.index, c.text) for c in answer.choices] == list(enumerate(np.repeat(wanted, 2)))
        assert answer.usage.prompt_tokens == sum(map(len, tokens[: len(wanted)]))


@pytest.mark.parametrize("as_tokens", [False, True])
def test_echo_scores_the_prompt_too(as_tokens, server, llm):
    text, vocab = "Once upon a time", llm.model.vocab
    tokens, reply = vocab.encode(text), llm.complete(text, **GREEDY)
    fields = {"prompt": tokens if as_tokens else text, "echo": True, "logprobs": 2, **GREEDY}
    (choice,) = server.post("/v1/completions", **fields).json()["choices"]
    odds, everything = choice["logprobs"], tokens + reply.tokens
    assert choice["text"] == text + reply.text
    assert (odds["tokens"][0], odds["token_logprobs"][0], odds["top_logprobs"][0]) == (
        "<s>",
        None,
        None,
    )
    for at, row in enumerate(fresh_logprobs(llm.model, everything[:-1], 1), 1):
        assert odds["token_logprobs"][at] == pytest.approx(row[everything[at]], abs=TOLERANCE)
        assert odds["top_logprobs"][at] == {
            vocab.piece(token).decode(): pytest.approx(row[token], abs=TOLERANCE)
            for token in [*np.argsort(row)[-2:].tolist(), everything[at]]
        }
    for token, offset in list(zip(odds["tokens"], odds["text_offset"], strict=True))[2:]:
        assert choice["text"][offset:].startswith(token)

    chunks = [
        e["choices"][0]
        for e in events_of(server.post("/v1/completions", **fields, stream=True))[:-1]
    ]
    assert "".join(chunk["text"] for chunk in chunks) == choice["text"]
    for key in ("tokens", "text_offset"):
        assert [item for chunk in chunks[:-1] for item in chunk["logprobs"][key]] == odds[key]
    only = server.post("/v1/completions", **fields | {"max_tokens": 0}).json()["choices"][0]
    assert (only["text"], only["logprobs"]["tokens"]) == (text, odds["tokens"][: len(tokens)])


def test_logprobs_without_echo_count_characters_from_the_prompt(client, llm):
    llm.say("é!")
    odds = client.completions.create(model="m", prompt="abc", logprobs=0).choices[0].logprobs
    assert (odds.tokens, odds.text_offset) == (["\\xc3", "\\xa9", "!"], [3, 3, 4])


def test_a_streamed_completion_through_the_client(server, llm):
    # Its type for a choice has no null finish_reason, though every stream has them.
    client = server.openai.copy(_extra_kwargs={"_strict_response_validation": False})
    llm.say("abc")
    stream = client.completions.create(model="m", prompt="Go", stream=True)
    assert [(c.choices[0].text, c.choices[0].finish_reason) for c in stream] == [
        ("a", None),
        ("b", None),
        ("c", None),
        ("", "stop"),
    ]


def test_a_bad_prompt_among_good_ones_is_a_status(server):
    response = server.post("/v1/completions", prompt=["Hi", "word " * 1100], stream=True)
    assert error_of(response, 400)["code"] == "context_length_exceeded"


@pytest.mark.parametrize("encoding", [openai.omit, "float"], ids=["base64", "float"])
def test_embeddings(encoding, server, served_models):
    client = server.openai.copy(_extra_kwargs={"_strict_response_validation": encoding == "float"})
    embedder = served_models["embedder"]

    def embed(texts, **fields):
        answer = client.embeddings.create(
            model="embed", input=texts, encoding_format=encoding, **fields
        )
        assert [item.index for item in answer.data] == list(range(len(answer.data)))
        return np.array([item.embedding for item in answer.data]), answer.usage.prompt_tokens

    rows, tokens = embed(TEXTS)
    assert (rows.tolist(), tokens) == (embedder.embed(TEXTS).tolist(), 9 + 2 * 3)
    short = rows[:, :8] / np.linalg.norm(rows[:, :8], axis=1, keepdims=True)
    np.testing.assert_allclose(embed(TEXTS, dimensions=8)[0], short, atol=1e-6)
    query, tokens = embed(TEXTS[0], extra_body={"input_type": "query"})
    assert (query.tolist(), tokens) == (embedder.embed(TEXTS[:1], prompt="query").tolist(), 8)
    with pytest.raises(openai.BadRequestError, match=r"\[1\] is 602 tokens"):
        embed(["salt", "salt " * 600])
    assert embed("salt " * 600, extra_body={"truncate": True})[1] == 512


def test_rerank(server, served_models):
    expected = served_models["reranker"].rank("salt", TEXTS)
    answer = server.post("/v1/rerank", query="salt", documents=TEXTS).json()
    assert answer["results"] == [{"index": i, "relevance_score": s} for i, s, _ in expected]
    assert (answer["model"], answer["usage"]["total_tokens"]) == ("rank", 9 + 4 * 3)
    documents = [{"text": text} for text in TEXTS]
    best = server.post(
        "/v1/rerank", query="salt", documents=documents, top_n=1, return_documents=True
    )
    assert [r["document"]["text"] for r in best.json()["results"]] == [expected[0].document]


def test_tokenize_and_detokenize(server, llm, served_models):
    def tokens(content, **fields):
        return server.post("/tokenize", content=content, **fields).json()["tokens"]

    text, end = "Hello 🦙 </s>", llm.model.vocab.eos
    assert server.post("/detokenize", tokens=tokens(text)).json() == {"content": text}
    assert end not in tokens(text)
    first, *_, last = tokens(text, add_special=True, parse_special=True)
    assert (first, last) == (llm.model.vocab.bos, end)
    assert server.post("/detokenize", tokens=[end]).json() == {"content": "</s>"}
    pieces = [token["piece"] for token in tokens("Hello🦙", with_pieces=True)]
    assert pieces == [" Hello", *([byte] for byte in "🦙".encode())]
    bert = served_models["embedder"].model.vocab
    assert tokens("salt", model="embed") == bert.encode("salt", add_special=False) != tokens("salt")


def test_models(client):
    assert [model.id for model in client.models.list()] == ["org/chat", "embed", "rank"]
    assert client.models.retrieve("org/chat").max_model_len == 1024
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("other")


def samples(response):
    families = text_string_to_metric_families(response.text)
    return {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}


def test_mounted_twice_in_a_users_app_with_its_own_metrics(served_models):
    app, llm = FastAPI(), pl.testing.scripted(["a", "b"])
    app.mount("/chat", create_app(llm, api_key="key"))
    app.mount("/{anything}", create_app(embedder=served_models["embedder"]))

    @app.middleware("http")
    async def passing(request, call_next):
        return await call_next(request)

    with running(app) as server:
        assert server.http.get("/chat/health").json() == {"status": "ok"}
        error_of(server.http.get("/chat/metrics"), 401)
        server.http.headers["authorization"] = "Bearer key"
        usage = server.post(f"/chat{CHAT}", **BRIEF).json()["usage"]
        assert events_of(server.post(f"/chat{CHAT}", **BRIEF, stream=True))[-1] == "[DONE]"
        assert "--model" in error_of(server.post(f"/other{CHAT}", **BRIEF), 404)["message"]
        assert server.post("/other/tokenize", content="salt").json()["tokens"]
        for path in ("a", "b", "v1/models/c", "v1/models/d"):
            error_of(server.http.get(f"/chat/{path}"), 404)
        error_of(server.http.put("/chat/health"), 405)
        seen, other = (samples(server.http.get(f"/{name}/metrics")) for name in ("chat", "other"))

    assert {
        key[1:]: count for key, count in seen.items() if key[0] == "pyllama_requests_total"
    } == {
        ("/health", "200"): 1,
        ("/health", "405"): 1,
        ("/metrics", "401"): 1,
        (CHAT, "200"): 2,
        ("other", "404"): 2,
        ("/v1/models/{name:path}", "404"): 2,
    }
    assert seen["pyllama_tokens_total", "prompt"] == 2 * usage["prompt_tokens"]
    assert (
        seen["pyllama_tokens_total", "completion"]
        == seen["pyllama_first_token_seconds_count",]
        == 2
    )
    assert seen["pyllama_cached_tokens",] == llm.status().cached_tokens > 0
    assert ("pyllama_requests_total", CHAT, "200") not in other
    assert not any(family.name.startswith("pyllama") for family in REGISTRY.collect())


def test_a_closed_model_is_a_503():
    with Directed(tiny_model("llama")) as llm, running(create_app(llm)) as server:
        assert server.http.get("/v1/models").json()["data"][0]["id"] == llm.model.path.stem
        llm.sampler = lambda logits, history: llm.close()
        error_of(server.post(CHAT, **BRIEF), 503)
        error_of(server.post(CHAT, **BRIEF, stream=True), 503)
        error_of(server.http.get("/health"), 503)
        assert server.http.get("/metrics").status_code == 200


def test_bad_arguments_to_create_app(llm, served_models):
    with pl.Embedder(served_models["embedder"].model, pooling="none", **EXACT) as unpooled:
        for arguments, message in [
            ({}, "nothing to serve"),
            ({"llm": "model.gguf"}, "llm must be a pyllama.LLM"),
            ({"embedder": unpooled}, "must pool"),
            ({"llm": llm, "api_key": ""}, "not empty"),
            ({"llm": llm, "max_queue": -1}, "max_queue"),
            ({"llm": llm, "allow_origins": ["app.example"]}, "https://"),
            ({"llm": llm, "allow_hosts": ["app.example:80"]}, "no port"),
        ]:
            with pytest.raises(pl.InvalidArgumentError, match=message):
                create_app(**arguments)
