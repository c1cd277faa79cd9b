"""Bad requests, strangers and limits."""

import hmac
import json
import select
import socket

import openai
import PIL.Image
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from serving import BRIEF, CHAT, HELLO, VALID, WEATHER, error_of, running

import pyllama as pl
from pyllama.dialects import fields
from pyllama.dialects.errors import Refusal
from pyllama.server import bodies, create_app

BAD = [
    (CHAT, {"messages": None}, "messages", "required"),
    (CHAT, {"messages": []}, "messages", "at least 1"),
    (CHAT, {"messages": [{"role": "function"}]}, "messages[0].role", "'assistant'"),
    (CHAT, {"messages": [{"role": "user", "content": [1]}]}, "messages[0].content[0]", "dict"),
    (CHAT, {"messages": [{"role": "user"}]}, None, "messages[0].content"),
    (CHAT, {"temprature": 1}, None, "did you mean 'temperature'"),
    (CHAT, {"temperature": "1"}, "temperature", "number"),
    (CHAT, {"top_k": -2}, None, "top_k"),
    (CHAT, {"n": 0}, "n", "1"),
    (CHAT, {"n": 129}, "n", "128"),
    (CHAT, {"top_logprobs": 1}, "top_logprobs", "needs logprobs"),
    (CHAT, {"logit_bias": {"the": 1}}, "logit_bias", "token ids"),
    (CHAT, {"logit_bias": {"99999": 1}}, None, "biased token"),
    (CHAT, {"logit_bias": {"9": 101}}, None, "100"),
    (CHAT, {"model": "embed"}, "model", "'org/chat' does"),
    (CHAT, {"functions": [{"name": "f"}]}, "functions", "use tools"),
    (CHAT, {"web_search_options": {}}, "web_search_options", "not supported"),
    (CHAT, {"modalities": ["text", "audio"]}, "modalities[1]", "'text'"),
    (CHAT, {"verbosity": "low"}, "verbosity", "'medium'"),
    (CHAT, {"tools": [{"type": "custom"}]}, "tools[0].type", "'function'"),
    (CHAT, {"tool_choice": "required"}, None, "needs tools"),
    (CHAT, {"tool_choice": WEATHER}, "tool_choice", "not among"),
    (
        CHAT,
        {"response_format": {"type": "json_schema"}},
        "response_format.json_schema.schema",
        "missing",
    ),
    (CHAT, {"grammar": "root ::= ("}, None, "grammar"),
    *(
        (CHAT, {name: "a.gguf"}, None, "unknown field")
        for name in ("adapters", "sampler", "template")
    ),
    ("/v1/completions", {"suffix": "end", "echo": True}, "echo", "suffix"),
    ("/v1/completions", {"best_of": 2}, "best_of", "not supported"),
    ("/v1/completions", {"prompt": []}, None, "empty"),
    ("/v1/completions", {"prompt": [1, -1], "echo": True}, None, "prompt[1]"),
    ("/v1/completions", {"prompt": ["a", "b"], "n": 65}, "prompt", "128"),
    ("/v1/embeddings", {"input": [[1, 2]]}, "input", "check_embedding_ctx_length"),
    ("/v1/embeddings", {"input": []}, "input", "1 to 2,048"),
    ("/v1/embeddings", {"dimensions": 9999}, "dimensions", "at most"),
    ("/v1/rerank", {"documents": ["a"] * 2049}, "documents", "2048"),
    ("/detokenize", {"tokens": [2**70]}, None, "tokens[0]"),
]


@pytest.mark.parametrize(("path", "changes", "param", "words"), BAD)
def test_a_bad_field_is_a_400_that_names_it(path, changes, param, words, server):
    error = error_of(server.post(path, **VALID[path] | changes), 400)
    assert (error["type"], error["param"]) == ("invalid_request_error", param)
    assert words in error["message"]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (
            fields.ChatRequest,
            openai.types.chat.completion_create_params.CompletionCreateParamsStreaming,
        ),
        (
            fields.CompletionRequest,
            openai.types.completion_create_params.CompletionCreateParamsStreaming,
        ),
        (fields.EmbeddingRequest, openai.types.EmbeddingCreateParams),
        (fields.StreamOptions, openai.types.chat.ChatCompletionStreamOptionsParam),
        (fields.Function, openai.types.shared_params.FunctionDefinition),
    ],
)
def test_each_of_openais_fields_is_honoured_ignored_or_refused(ours, theirs):
    assert set(theirs.__annotations__) <= {*ours.model_fields, *ours.ignored, *ours.refused}


def test_the_fields_that_are_passed_on_are_the_librarys_options():
    assert set(fields.PassedOn.model_fields) <= set(pl.GenerationOptions.__annotations__)


def test_nulls_and_harmless_fields_change_nothing(server, llm):
    harmless = {"user": "ann", "store": True, "metadata": {"a": "b"}, "modalities": ["text"]}
    nulls = dict.fromkeys(["n", "stop", "tools", "stream", "stream_options", "audio", "unheard_of"])
    answer = server.post(CHAT, **BRIEF, temperature=0, **harmless, **nulls).json()
    expected = llm.chat(HELLO, max_tokens=1, temperature=0)
    assert answer["choices"][0]["message"]["content"] == expected.text


def test_no_url_is_fetched_and_no_path_is_opened(server, tmp_path):
    PIL.Image.new("RGB", (32, 32)).save(picture := tmp_path / "a.png")
    (schema := tmp_path / "a.json").write_text('{"type": "object"}')

    def refused(**changes):
        return error_of(server.post(CHAT, **BRIEF | changes), 400)["message"]

    def saying(kind, **inner):
        return refused(messages=[{"role": "user", "content": [{"type": kind, kind: inner}]}])

    with socket.create_server(("127.0.0.1", 0)) as bait:
        url = f"http://127.0.0.1:{bait.getsockname()[1]}/a"
        for place in (url, str(picture), picture.as_uri()):
            assert "data: URL" in saying("image_url", url=place)
            assert "input_audio.data" in saying("input_audio", data=place, format="wav")
            assert "'file'" in saying("file", file_id=place)
        for place in (url, str(schema), schema.as_uri()):
            document = {"type": "object", "properties": {"a": {"anyOf": [{"$ref": place}]}}}
            form = {"type": "json_schema", "json_schema": {"name": "a", "schema": document}}
            tool = {"type": "function", "function": {"name": "a", "parameters": document}}
            assert "fetches nothing" in refused(response_format=form)
            assert "fetches nothing" in refused(tools=[tool])
        assert select.select([bait], [], [], 0)[0] == []


def test_no_field_chooses_the_template(server, llm, tmp_path):
    """The library's `template=` may name a file."""
    (template := tmp_path / "a.jinja").write_text("{{ messages[0].content }}")
    named = dict.fromkeys(["template", "chat_template"], str(template))
    for name, path in named.items():
        error_of(server.post(CHAT, **BRIEF, **{name: path}), 400)
        error_of(server.post("/v1/completions", prompt="Hi", **{name: path}), 400)
        error_of(server.post(CHAT, messages=[HELLO[0] | {name: path}]), 400)
    answer = server.post(CHAT, **BRIEF, model=str(template), chat_template_kwargs=named).json()
    own, other = (len(llm.render(HELLO, template=given).tokens) for given in (None, template))
    assert answer["usage"]["prompt_tokens"] == own != other


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"", "not valid JSON"),
        (b'{"content": "\xff"}', "not valid JSON"),
        (b'{"content": "\\ud8"}', "not valid JSON"),
        (b'{"content": NaN}', "not valid JSON"),
        (b"[]", "JSON object"),
        (b"[" * 100_000, "64 deep"),
        (b'{"a": [' + b"[]," * 2**19 + b"0]}", "JSON values"),
        (b'{"content": "' + b"a" * (2**22 + 1) + b'"}', "4194304"),
    ],
    ids=range(8),
)
def test_a_bad_body(body, words, server):
    assert words in error_of(server.http.post("/tokenize", content=body), 400)["message"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_body_as_an_editor_saves_it_and_curl_sends_it(encoding, server):
    form = {"content-type": "application/x-www-form-urlencoded"}
    response = server.http.post(
        "/tokenize", content='{"content":\r\n"é"}\r\n'.encode(encoding), headers=form
    )
    assert response.json() == server.post("/tokenize", content="é").json()


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le"])
def test_a_body_in_another_encoding_is_told_so(encoding, server):
    response = server.http.post("/tokenize", content='{"content": "é"}'.encode(encoding))
    assert "UTF-8" in error_of(response, 400)["message"]


@settings(max_examples=25)
@given(
    st.lists(st.tuples(st.booleans(), st.text('[]{}\\",', max_size=4)), min_size=62, max_size=65)
)
def test_depth_counts_brackets_outside_strings(levels):
    value = 0
    for is_list, text in levels:
        value = [text, value] if is_list else {text: value}
    body = json.dumps({"user": value}).encode()
    if len(levels) < 64:
        assert bodies.parse(fields.ModelRequest, body).model is None
    else:
        with pytest.raises(Refusal, match="64 deep"):
            bodies.parse(fields.ModelRequest, body)


def test_the_size_limit_holds_before_the_body_ends(llm, monkeypatch):
    def status(head, body=b""):
        with socket.create_connection(("127.0.0.1", server.port), timeout=30) as connection:
            connection.sendall(
                b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\n%s\r\n\r\n%s" % (head, body)
            )
            return int(connection.recv(4096).split()[1])

    with running(create_app(llm, max_body_bytes=100)) as server:
        exact = b'{"content": "a"}'.ljust(100)
        for wrap in (bytes, lambda body: iter([body[:50], body[50:]])):
            assert server.http.post("/tokenize", content=wrap(exact)).status_code == 200
            error_of(server.http.post("/tokenize", content=wrap(exact + b" ")), 413)
        assert status(b"Content-Length: 1000000000") == 413
        assert status(b"Transfer-Encoding: chunked", b"40\r\n%s\r\n" % (b" " * 64) * 2) == 413
        assert status(b"Content-Encoding: gzip") == 415
        monkeypatch.setattr(bodies, "PATIENCE", 0.01)
        assert status(b"Content-Length: 10", b"{") == 408


@pytest.fixture(scope="module")
def guarded(served_models):
    rules = {"allow_origins": ["HTTPS://App.example:443/"], "allow_hosts": "LLM.example"}
    with running(create_app(**served_models, api_key="secret\r\n", **rules)) as server:
        yield server


def test_the_key(guarded, monkeypatch):
    paths = guarded.http.get("/openapi.json").json()["paths"]
    assert paths.pop("/health") and guarded.http.get("/health").status_code == 200
    for path, methods in paths.items():
        for method in methods:
            error = error_of(guarded.http.request(method, path), 401)
            assert error.get("code", "invalid_api_key") == "invalid_api_key"
    with pytest.raises(openai.AuthenticationError):
        guarded.openai.models.list()
    assert guarded.openai.copy(api_key="secret").models.list().data

    compared, compare = [], hmac.compare_digest
    monkeypatch.setattr(
        hmac, "compare_digest", lambda a, b: compared.append(len(a) - len(b)) or compare(a, b)
    )
    for wrong in (
        b"Bearer secre",
        b"Bearer secrets",
        b"secret",
        b"Basic secret",
        b"Bearer s\xe9cret",
    ):
        error_of(guarded.http.get("/metrics", headers={"authorization": wrong}), 401)
    assert compared == [0] * 10  # each of the two headers


@pytest.mark.parametrize(
    ("headers", "by_default", "if_allowed"),
    [
        ({"host": "localhost:1"}, 200, 200),
        ({"host": "[::1]:1", "origin": "http://[::1]:1"}, 200, 200),
        ({"host": "localhost:1", "origin": "http://localhost:2"}, 403, 403),
        ({"origin": "https://app.example", "content-type": "text/plain"}, 403, 200),
        ({"origin": "https://app.example.other.example"}, 403, 403),
        ({"origin": "null"}, 403, 403),
        ({"host": "", "origin": "null"}, 403, 403),
        ({"sec-fetch-site": "cross-site"}, 403, 403),
        ({"host": "llm.example:1", "origin": "http://llm.example:1"}, 403, 200),
        ({"host": "rebound.example:1", "origin": "http://rebound.example:1"}, 403, 403),
        ({"host": "rebound.example"}, 403, 403),
        ({"host": "localhost.rebound.example"}, 403, 403),
    ],
)
def test_other_origins(headers, by_default, if_allowed, server, guarded):
    headers = {**headers, "authorization": "Bearer secret"}
    assert [
        it.http.post("/tokenize", content='{"content": ""}', headers=headers).status_code
        for it in (server, guarded)
    ] == [by_default, if_allowed]


def test_an_allowed_page_can_read_answers_and_errors(server, guarded):
    page = {"origin": "https://app.example"}
    asking = {
        "access-control-request-method": "POST",
        "access-control-request-headers": "authorization",
    }
    error_of(server.http.options(CHAT, headers=page | asking), 403)
    responses = [
        guarded.http.options(CHAT, headers=page | asking),
        guarded.http.post(CHAT, headers=page),
        guarded.http.post(
            CHAT, json=BRIEF | {"stream": True}, headers=page | {"authorization": "Bearer secret"}
        ),
    ]
    assert [(r.status_code, r.headers["access-control-allow-origin"]) for r in responses] == [
        (status, page["origin"]) for status in (200, 401, 200)
    ]
