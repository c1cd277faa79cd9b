"""langchain-tests' own suites, on a scripted model that always answers well, and on real ones."""

import pytest
from langchain_core.exceptions import OutputParserException
from langchain_tests import integration_tests, unit_tests
from support import EXACT, SMOLLM
from tiny_models import tiny_model

import pyllama as pl
from pyllama.langchain import ChatPyllama, PyllamaEmbeddings
from pyllama.testing import call, scripted

pytestmark = pytest.mark.filterwarnings("ignore::langchain_core._api.LangChainBetaWarning")

ARGUMENTS = {
    "magic_function": {"input": 3},
    "magic_function_no_args": {},
    "greeting_generator": {"answer_style": "Pirate"},
    "my_adder_tool": {"a": 3, "b": 4},
    "get_weather": {"location": "San Francisco, CA"},
    "unicode_customer": {"customer_name": "你好 こんにちは", "description": "A company"},
}
BEYOND_SMOLLM = {
    "test_tool_calling": "it calls twice, with wrong numbers",
    "test_tool_calling_async": "it calls twice, with wrong numbers",
    "test_tool_calling_with_no_arguments": "it calls twice",
    "test_agent_loop": "it calls no tool unless it must",
}


@pytest.fixture
def benchmark():
    """Nothing is timed."""
    return lambda function: function()


@pytest.fixture
def vcr():
    """Nothing goes over HTTP, so the case that would replay it skips itself."""


@pytest.fixture
def snapshot():
    """A loaded model has no JSON form, so the case that would compare it skips itself."""


def answer_well(request):
    if request.tools and request.messages[-1]["role"] != "tool":
        return call(request.tools[0], **ARGUMENTS[request.tools[0]])
    if "schema" in request.options:
        return {"setup": "Why do cats nap?", "punchline": "To paws."}
    return "Good day."


class Chat:
    chat_model_class = ChatPyllama
    supports_json_mode = True
    supports_model_override = False  # a ChatPyllama is one loaded model

    @property
    def standard_chat_model_params(self):
        return {"temperature": 0, "timeout": 250}  # there is no key, and nothing to retry

    @property
    def supported_usage_metadata_details(self):
        return {"invoke": ["cache_read_input"], "stream": ["cache_read_input"]}

    def invoke_with_cache_read_input(self, *, stream=False):
        chat = ChatPyllama(**self.chat_model_params)
        chat.invoke("Say good day.", max_tokens=1)
        *_, last = chat.stream("Say good day.") if stream else [chat.invoke("Say good day.")]
        assert last.usage_metadata["input_token_details"]["cache_read"] > 0
        return last


@pytest.fixture(scope="class")
def on_script(request):
    with scripted(answer_well, n_ctx=8192) as llm:
        request.cls.chat_model_params = {"model": llm}
        yield


@pytest.fixture(scope="class")
def on_smollm(request):
    defaults = {"temperature": 0, "max_tokens": 128, "repeat_penalty": 1.1}
    with pl.LLM(SMOLLM, n_ctx=2048, threads=1, defaults=defaults) as llm:
        request.cls.chat_model_params = {"model": llm}
        yield


@pytest.mark.usefixtures("on_script")
class TestChatUnit(Chat, unit_tests.ChatModelUnitTests):
    pass


@pytest.mark.usefixtures("on_script")
class TestChatOnAScript(Chat, integration_tests.ChatModelIntegrationTests):
    pass


@pytest.mark.slow
@pytest.mark.usefixtures("on_smollm")
class TestChatOnSmolLM(Chat, integration_tests.ChatModelIntegrationTests):
    @pytest.fixture(autouse=True)
    def excused(self, request):
        if reason := BEYOND_SMOLLM.get(request.node.originalname):
            wrong = (AssertionError, OutputParserException)
            request.applymarker(pytest.mark.xfail(reason=reason, raises=wrong))


class Embeddings:
    embeddings_class = PyllamaEmbeddings

    @property
    def embedding_model_params(self):
        return {"model": tiny_model("llama"), "pooling": "mean", "n_ctx": 64, **EXACT}


class TestEmbeddingsUnit(Embeddings, unit_tests.EmbeddingsUnitTests):
    pass


class TestEmbeddings(Embeddings, integration_tests.EmbeddingsIntegrationTests):
    pass


@pytest.mark.slow
class TestEmbeddingsOnMiniLM(Embeddings, integration_tests.EmbeddingsIntegrationTests):
    @property
    def embedding_model_params(self):
        return {"model": "sentence-transformers/all-MiniLM-L6-v2"}
