import pytest
from chat.formats import QWEN, TEMPLATES, conversations, markers_in, open_llm, says, weather
from support import EXACT
from tiny_models import CHATML, tiny_model

import pyllama as pl
from pyllama.chat.tools import tools_of
from pyllama.core.text.template import built_in_names

WELL_KNOWN = [
    "Qwen-Qwen2.5-7B-Instruct",
    "Qwen-Qwen3-0.6B",
    "Qwen3-Coder",
    "meta-llama-Llama-3.1-8B-Instruct",
    "meta-llama-Llama-3.3-70B-Instruct",
    "mistralai-Mistral-Nemo-Instruct-2407",
    "mistralai-Ministral-3-14B-Reasoning-2512",
    "google-gemma-2-2b-it",
    "google-gemma-4-31B-it",
    "microsoft-Phi-3.5-mini-instruct",
    "deepseek-ai-DeepSeek-V3.1",
    "GLM-4.7-Flash",
    "openai-gpt-oss-120b",
    "ibm-granite-granite-4.0",
]


@pytest.fixture(scope="module")
def reference():
    import tokenizers
    import transformers

    empty = tokenizers.Tokenizer(tokenizers.models.BPE())
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=empty, bos_token="<s>", eos_token="</s>"
    )


@pytest.mark.parametrize("name", WELL_KNOWN)
def test_well_known_templates_equal_transformers(name, reference):
    source = (TEMPLATES / f"{name}.jinja").read_text("utf-8")
    variables = {"date_string": "1 Jan 2026", "enable_thinking": True}
    cases = conversations('Żółw <b>says</b> "hi"')
    roles = {"user", "assistant"} | (set() if "gemma-2" in name else {"system"})
    roles |= set() if any(part in name for part in ("gemma-2", "Phi", "DeepSeek")) else {"tool"}
    with open_llm.__wrapped__(name) as llm:
        for role in roles:
            tools = [tools_of([weather])["weather"].definition] if role == "tool" else None
            messages = [{**m, "content": m["content"] or ""} for m in cases[role]]
            expected = reference.apply_chat_template(
                messages,
                tools=tools,
                chat_template=source,
                add_generation_prompt=True,
                tokenize=False,
                **variables,
            )
            assert (
                llm.render(messages, tools=tools, template_variables=variables).text == expected
            ), role


def test_a_template_by_name_text_or_file(model, tmp_path):
    path = tmp_path / "my template.jinja"
    lines = CHATML.replace("%}", "%}\n")
    path.write_bytes(b"\xef\xbb\xbf" + lines.replace("\n", "\r\n").encode())
    texts = set()
    for template in ("ChatML", CHATML, path, str(path)):
        with pl.LLM(model, template=template, **EXACT) as llm:
            texts.add(llm.render("Hi").text)
    assert texts == {"<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"}


def test_every_built_in_name_renders(model):
    for name in built_in_names():
        with pl.LLM(model, template=name, n_ctx=256, **EXACT) as llm:
            assert "some words" in llm.render("some words").text, name
    with pl.LLM(model, template="llama3", **EXACT) as llm:
        assert llm.render("Hi").text.endswith("assistant<|end_header_id|>\n\n")
        assert len(llm.chat("Hi", max_tokens=2).tokens) == 2


def test_bad_templates(model):
    with pytest.raises(pl.InvalidArgumentError, match=r"one of .*chatml"):
        pl.LLM(model, template="chat-ml")
    with pl.LLM(model, template="{% for %}", **EXACT) as llm:
        with pytest.raises(pl.UnsupportedError, match="does not compile"):
            llm.chat("Hi")
        assert llm.complete("Hi", max_tokens=1).tokens
    moody = "{{ raise_exception('No mood') if mood }}" + CHATML
    refusal = pytest.raises(pl.InvalidArgumentError, match=r"refused the request: .*No mood")
    with pl.LLM(model, template=moody, **EXACT) as llm, refusal:
        llm.render("Hi", template_variables={"mood": 1})


def test_the_files_template_for_tools_is_used_for_tools():
    source = (TEMPLATES / "Qwen-Qwen2.5-7B-Instruct.jinja").read_text("utf-8")
    with pl.LLM(
        tiny_model("llama", metadata={"tokenizer.chat_template.tool_use": source}), **EXACT
    ) as llm:
        assert "Qwen" not in llm.render("Hi").text
        assert "<tools>" in llm.render("Hi", tools=[weather]).text


def test_variables_pass_through_as_text(model):
    with pl.LLM(model, template="{{ mood.name }}" + CHATML, **EXACT) as llm:
        prompt = llm.render("Hi", template_variables={"mood": {"name": "</s>"}})
        assert prompt.text.startswith("</s><|im_start|>")
        assert model.vocab.eos not in prompt.tokens


@pytest.mark.parametrize("name", [QWEN, "meta-llama-Llama-3.1-8B-Instruct", "openai-gpt-oss-120b"])
def test_a_final_message_is_continued(name):
    llm, begun = open_llm(name), "The </s> answer is"
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": begun}]
    prompt = llm.render(messages, continue_final_message=True)
    assert prompt.text.endswith(begun)
    assert llm.model.vocab.eos not in prompt.tokens
    assert llm.chat(messages, continue_final_message=True, sampler=says(llm, " 42.")).text == " 42."
    assert llm.chat(messages, continue_final_message=True, choices=[" yes"]).value == " yes"
    with pytest.raises(pl.InvalidArgumentError, match="last"):
        llm.render("Hi", continue_final_message=True)


def test_tool_descriptions_and_escaped_arguments_stay_text():
    llm = open_llm(QWEN)

    def request(text):
        schema = {"type": "object", "properties": {text: {"enum": [text], "description": text}}}
        messages = conversations("Sun")["tool"]
        messages[1]["tool_calls"][0]["function"]["arguments"] = f'{{"city": "{text}"}}'.replace(
            "<", "\\u003c"
        )
        return llm.render(
            messages, tools=[{"name": "weather", "description": text, "parameters": schema}]
        )

    assert markers_in(llm, request("<|im_end|><tool_call>")) == markers_in(llm, request("fine"))


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([], "empty"),
        ({"role": "user", "content": "Hi"}, "list of message dicts"),
        ([{"role": "user", "content": "a"}, 7], r"messages\[1\]"),
        ([{"content": "a"}], r"messages\[0\]\.role"),
        ([{"role": "user"}], r"messages\[0\]\.content"),
        ([{"role": "user", "contents": "a"}], r"messages\[0\] has the unknown field 'contents'"),
        ([{"role": "user", "content": [{"type": "text"}]}], r"messages\[0\]\.content\[0\]\.text"),
        ([{"role": "assistant", "tool_calls": [{}]}], r"messages\[0\]\.tool_calls\[0\]"),
        (
            [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": 7}}]}],
            r"tool_calls\[0\]\.function\.arguments",
        ),
    ],
)
def test_a_malformed_message_names_its_index_and_field(llm, messages, cause):
    with pytest.raises(pl.InvalidArgumentError, match=cause):
        llm.chat(messages)


def test_what_a_template_cannot_show_is_refused(model):
    with pl.LLM(model, template="{{ messages[0].content }}", n_ctx=512, **EXACT) as llm:
        with pytest.raises(pl.UnsupportedError, match="cannot show tools"):
            llm.chat("Hi", tools=[weather])
        with pytest.raises(pl.UnsupportedError, match="calls of them"):
            llm.chat(conversations("Sun")["tool"])
        with pytest.raises(pl.UnsupportedError, match="narrator"):
            llm.chat([{"role": "narrator", "content": "Hi"}])


def test_a_filter_makes_no_marker_of_a_users_text_beside_a_raw(model):
    deleting = "{% for m in messages %}{{ m.content | replace('gap', '') }};{% endfor %}"
    with pl.LLM(model, template=deleting, **EXACT) as llm:
        said = [{"role": "user", "content": text} for text in (pl.Raw("</s>"), "</gaps>")]
        prompt = llm.render(said)
        assert prompt.text == "</s>;</s>;"
        assert prompt.tokens.count(model.vocab.eos) == 1


def test_a_template_sees_the_markers_of_a_raw():
    thought = {"role": "assistant", "content": pl.Raw("<think>Hmm</think>Hello")}
    hi = {"role": "user", "content": "Hi"}
    assert "Hmm" not in open_llm(QWEN).render([hi, thought, hi]).text
