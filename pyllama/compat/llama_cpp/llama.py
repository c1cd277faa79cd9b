"""`Llama`: the original's signatures. Each hands its arguments, by name, to the module for its job."""

import importlib
import os
import random
from collections import deque
from collections.abc import Generator, Iterable, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from pyllama._base import checks
from pyllama._base.reprs import described
from pyllama.compat.llama_cpp.chats import Chat
from pyllama.compat.llama_cpp.completions import Call, Completion
from pyllama.compat.llama_cpp.llama_cache import BaseLlamaCache
from pyllama.compat.llama_cpp.llama_chat_format import MTMDChatHandler, default_name, format_of
from pyllama.compat.llama_cpp.llama_cpp import LLAMA_DEFAULT_SEED
from pyllama.compat.llama_cpp.llama_grammar import LlamaGrammar as LlamaGrammar
from pyllama.compat.llama_cpp.llama_speculative import LlamaDraftModel
from pyllama.compat.llama_cpp.llama_tokenizer import LlamaTokenizer, spelling
from pyllama.compat.llama_cpp.llama_types import Json
from pyllama.compat.llama_cpp.loading import Engine, Folder, as_text, downloaded, value_errors
from pyllama.compat.llama_cpp.sampling import Ids, Logits
from pyllama.compat.llama_cpp.sampling import LogitsProcessorList as LogitsProcessorList
from pyllama.compat.llama_cpp.sampling import StoppingCriteriaList as StoppingCriteriaList
from pyllama.compat.llama_cpp.stepping import History, common_length
from pyllama.compat.llama_cpp.stepping import LlamaState as LlamaState


class Llama:
    """llama-cpp-python's class, on an `LLM`. Any number of threads may complete, chat and embed.

    The arguments and results are the original's, but for [the differences](../from-llama-cpp-python.md).
    One more keyword, `parallel`, is as for `LLM`.

    Attributes:
        model_path: As given.
        metadata: The file's values, as text.
        chat_format: As given, or else the one in use. It may be set.
        chat_handler: As given.
        cache: What `set_cache` was given.
        context_params: Holds `n_ctx` and `n_batch`.
        n_batch: The most tokens of a text that `embed` reads.
        last_n_tokens_size: How many of a reply's tokens the penalties count. It may be set.
        verbose: As given. The engine's messages go to `logging` either way.

    Raises:
        UnsupportedError: An argument cannot be honoured. The message names it.
        ValueError: The file cannot be found or loaded.
    """

    def __init__(
        self,
        model_path: str | os.PathLike[str],
        *,
        n_gpu_layers: int = 0,
        split_mode: int = 1,
        main_gpu: int = 0,
        tensor_split: Sequence[float] | None = None,
        vocab_only: bool = False,
        use_mmap: bool = True,
        use_mlock: bool = False,
        kv_overrides: Json | None = None,
        seed: int = LLAMA_DEFAULT_SEED,
        n_ctx: int = 512,
        n_batch: int = 512,
        n_ubatch: int = 512,
        n_threads: int | None = None,
        n_threads_batch: int | None = None,
        rope_scaling_type: int | None = -1,
        pooling_type: int = -1,
        attention_type: int = -1,
        rope_freq_base: float = 0.0,
        rope_freq_scale: float = 0.0,
        yarn_ext_factor: float = -1.0,
        yarn_attn_factor: float = 1.0,
        yarn_beta_fast: float = 32.0,
        yarn_beta_slow: float = 1.0,
        yarn_orig_ctx: int = 0,
        logits_all: bool = False,
        embedding: bool = False,
        offload_kqv: bool = True,
        flash_attn: bool = False,
        op_offload: bool | None = None,
        swa_full: bool | None = None,
        no_perf: bool = False,
        last_n_tokens_size: int = 64,
        lora_base: str | None = None,
        lora_scale: float = 1.0,
        lora_path: str | os.PathLike[str] | None = None,
        numa: bool | int = False,
        chat_format: str | None = None,
        chat_handler: object = None,
        draft_model: LlamaDraftModel | None = None,
        tokenizer: object = None,
        type_k: int | None = None,
        type_v: int | None = None,
        spm_infill: bool = False,
        verbose: bool = True,
        **kwargs: Any,
    ) -> None:
        given = _arguments(locals())
        self._arguments = given | kwargs
        self.set_seed(seed)
        seeing: Json = {"projector": False}
        if isinstance(chat_handler, MTMDChatHandler):
            path = Path(chat_handler.clip_model_path)
            seeing = {"projector": path, "projector_gpu": chat_handler.use_gpu}
        with value_errors():
            self._engine = engine = Engine(given, kwargs, seeing)
            format_of(chat_format, chat_handler, engine.model.metadata)
            if not (vocab_only or embedding):
                _ = engine.llm
        self._history = History(engine)
        self.model_path, self.metadata = os.fspath(model_path), as_text(engine.model.metadata)
        self.chat_format = chat_format or default_name(self.metadata)
        self.chat_handler = chat_handler
        self.cache: BaseLlamaCache | None = None
        self.context_params = SimpleNamespace(n_ctx=engine.n_ctx, n_batch=engine.n_batch)
        self.n_batch, self.last_n_tokens_size = engine.n_batch, last_n_tokens_size
        self.verbose = verbose

    def __repr__(self) -> str:
        model = self._engine.model
        return described(self, model.path.name, f"n_ctx={self.n_ctx()}", model.closed and "closed")

    def __getstate__(self) -> Json:
        return self._arguments

    def __setstate__(self, arguments: Json) -> None:
        Llama.__init__(self, **arguments)

    @classmethod
    def from_pretrained(
        cls,
        repo_id: str,
        filename: str,
        additional_files: Iterable[str] | None = None,
        local_dir: Folder = None,
        local_dir_use_symlinks: bool | str = "auto",
        cache_dir: Folder = None,
        **kwargs: Any,
    ) -> "Llama":
        """Download from the Hugging Face hub the one file that each name or glob matches, and load."""
        patterns = [filename, *(additional_files or ())]
        paths = [downloaded(repo_id, pattern, local_dir, cache_dir) for pattern in patterns]
        return cls(model_path=paths[0], **kwargs)

    def create_completion(
        self,
        prompt: str | Sequence[int],
        suffix: str | None = None,
        max_tokens: int | None = 16,
        temperature: float = 0.8,
        top_p: float = 0.95,
        min_p: float = 0.05,
        typical_p: float = 1.0,
        logprobs: int | None = None,
        echo: bool = False,
        stop: str | Sequence[str] | None = [],
        frequency_penalty: float = 0.0,
        presence_penalty: float = 0.0,
        repeat_penalty: float = 1.0,
        top_k: int = 40,
        stream: bool = False,
        seed: int | None = None,
        tfs_z: float = 1.0,
        mirostat_mode: int = 0,
        mirostat_tau: float = 5.0,
        mirostat_eta: float = 0.1,
        model: str | None = None,
        stopping_criteria: StoppingCriteriaList | None = None,
        logits_processor: LogitsProcessorList | None = None,
        grammar: LlamaGrammar | None = None,
        logit_bias: Mapping[int, float] | None = None,
    ) -> Any:
        """Continue a text, in which a control token's spelling is that token. So does calling it.

        It gives a dict, or with `stream` a generator of them. Too long a prompt is a `ValueError`.
        """
        call = self._call(_arguments(locals()))
        with value_errors():
            completion = Completion(call)
        return completion.streamed() if stream else completion.whole()

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.create_completion(*arguments, **keywords)

    def create_chat_completion(
        self,
        messages: Sequence[Mapping[str, Any]],
        functions: Sequence[Json] | None = None,
        function_call: str | Json | None = None,
        tools: Sequence[Json] | None = None,
        tool_choice: str | Json | None = None,
        temperature: float = 0.2,
        top_p: float = 0.95,
        top_k: int = 40,
        min_p: float = 0.05,
        typical_p: float = 1.0,
        stream: bool = False,
        stop: str | Sequence[str] | None = [],
        seed: int | None = None,
        response_format: Json | None = None,
        max_tokens: int | None = None,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        repeat_penalty: float = 1.0,
        tfs_z: float = 1.0,
        mirostat_mode: int = 0,
        mirostat_tau: float = 5.0,
        mirostat_eta: float = 0.1,
        model: str | None = None,
        logits_processor: LogitsProcessorList | None = None,
        grammar: LlamaGrammar | None = None,
        logit_bias: Mapping[int, float] | None = None,
        logprobs: bool | None = None,
        top_logprobs: int | None = None,
    ) -> Any:
        """Answer messages, in which text stays text. It gives and raises as `create_completion` does."""
        given = _arguments(locals())
        if callable(self.chat_handler):
            return self.chat_handler(llama=self, **given)
        form = format_of(self.chat_format, self.chat_handler, self.metadata)
        with value_errors():
            chat = Chat(self._call(given), form)
        return chat.streamed() if stream else chat.whole()

    def create_chat_completion_openai_v1(self, *args: Any, **kwargs: Any) -> Any:
        """As `create_chat_completion`, with the `openai` package's objects for dicts."""
        types = importlib.import_module("openai.types.chat")  # by name, or freezers would bundle it
        if isinstance(result := self.create_chat_completion(*args, **kwargs), dict):
            return types.ChatCompletion(**result)
        return (types.ChatCompletionChunk(**chunk) for chunk in result)

    def create_embedding(self, input: str | Sequence[str], model: str | None = None) -> Json:
        """As `embed`, in the shape of OpenAI's reply."""
        vectors, count = self.embed([input] if isinstance(input, str) else input, return_count=True)
        return {
            "object": "list",
            "data": [
                {"object": "embedding", "embedding": vector, "index": index}
                for index, vector in enumerate(vectors)
            ],
            "model": model or self.model_path,
            "usage": {"prompt_tokens": count, "total_tokens": count},
        }

    def embed(
        self,
        input: str | Sequence[str],
        normalize: bool = False,
        truncate: bool = True,
        return_count: bool = False,
    ) -> Any:
        """Give a list of floats for each text, cut at `n_batch` tokens; unpooled, for each token."""
        if (embedder := self._engine.embedder) is None:
            raise RuntimeError("this Llama was made without embedding=True")
        texts = [input] if isinstance(input, str) else checks.items("input", input)
        with value_errors():
            rows = embedder.embed(texts, normalize=normalize, truncate=truncate)
        vectors = rows[0].tolist() if isinstance(input, str) else [row.tolist() for row in rows]
        if return_count:
            return vectors, embedder.count_tokens(texts, truncate=truncate)
        return vectors

    def tokenize(self, text: bytes, add_bos: bool = True, special: bool = False) -> list[int]:
        """Give the tokens of UTF-8. With `special`, a control token's spelling is that token."""
        spelled = text.decode(errors="replace") if isinstance(text, bytes) else text
        return self._engine.vocab.encode(
            spelled, add_special=bool(add_bos), parse_special=bool(special)
        )

    def detokenize(
        self, tokens: Sequence[int], prev_tokens: Sequence[int] | None = None, special: bool = False
    ) -> bytes:
        """Give their bytes, with control tokens if `special`."""
        return spelling(self._engine.vocab, tokens, special=bool(special))

    def tokenizer(self) -> LlamaTokenizer:
        """Give an object with those two methods, and `encode` and `decode` for a str."""
        return LlamaTokenizer(self)

    def reset(self) -> None:
        """Empty the sequence that `eval` adds to. Each completion, chat and `generate` replaces it."""
        self._history.read = list

    def eval(self, tokens: Iterable[int]) -> None:
        """Read more tokens."""
        if more := list(tokens):
            self._history.move_to(self._history.tokens + more)

    def sample(
        self,
        top_k: int = 40,
        top_p: float = 0.95,
        min_p: float = 0.05,
        typical_p: float = 1.0,
        temp: float = 0.8,
        repeat_penalty: float = 1.0,
        frequency_penalty: float = 0.0,
        presence_penalty: float = 0.0,
        tfs_z: float = 1.0,
        mirostat_mode: int = 0,
        mirostat_eta: float = 0.1,
        mirostat_tau: float = 5.0,
        penalize_nl: bool = True,
        logits_processor: LogitsProcessorList | None = None,
        grammar: LlamaGrammar | None = None,
        idx: int | None = None,
    ) -> int:
        """Pick the token that follows the sequence, or its token at `idx`. It is not read."""
        return self._history.sample(
            _arguments(locals()), self.last_n_tokens_size, self._next_seed()
        )

    def generate(
        self,
        tokens: Sequence[int],
        top_k: int = 40,
        top_p: float = 0.95,
        min_p: float = 0.05,
        typical_p: float = 1.0,
        temp: float = 0.8,
        repeat_penalty: float = 1.0,
        reset: bool = True,
        frequency_penalty: float = 0.0,
        presence_penalty: float = 0.0,
        tfs_z: float = 1.0,
        mirostat_mode: int = 0,
        mirostat_tau: float = 5.0,
        mirostat_eta: float = 0.1,
        penalize_nl: bool = True,
        logits_processor: LogitsProcessorList | None = None,
        stopping_criteria: StoppingCriteriaList | None = None,
        grammar: LlamaGrammar | None = None,
    ) -> Generator[int, Sequence[int] | None, None]:
        """Yield tokens, end tokens too, until a criterion holds. Those that you `send` are added."""
        given = _arguments(locals())
        return self._history.generate(given, self.last_n_tokens_size, self._next_seed())

    @property
    def n_tokens(self) -> int:
        """The length of the sequence. Setting a lower one rewinds it."""
        return len(self._history.tokens)

    @n_tokens.setter
    def n_tokens(self, length: int) -> None:
        tokens = self._history.tokens
        self._history.read = tokens[: checks.integer("n_tokens", length, 0, len(tokens))].copy

    @property
    def input_ids(self) -> Ids:
        """A copy of its tokens."""
        return np.array(self._history.tokens, np.intc)

    @property
    def eval_tokens(self) -> deque[int]:
        """The same, as a deque."""
        return deque(self._history.tokens, self.n_ctx())

    @property
    def scores(self) -> Logits:
        """The row of logits after each of them. It needs `logits_all`."""
        return self._history.rows()

    @property
    def eval_logits(self) -> deque[list[float]]:
        """Those rows as lists, or without `logits_all` the last."""
        if self._history.keeps_rows:
            return deque(self.scores.tolist())
        tokens = self._history.tokens
        return deque([self._history.row_after(tokens).tolist()] if tokens else [])

    def save_state(self) -> LlamaState:
        """Copy the sequence, up to its first image."""
        return self._history.save(self._seed)

    def load_state(self, state: LlamaState) -> None:
        """Go back to such a copy. A prompt that starts with its tokens does not read them again."""
        self._history.load(checks.instance("state", state, LlamaState, "a LlamaState"))
        self.set_seed(state.seed)

    def set_cache(self, cache: BaseLlamaCache | None) -> None:
        """Keep more prompts than the context holds, from now on."""
        self._engine.set_cache(cache)
        self.cache = cache

    def set_seed(self, seed: int) -> None:
        """Make later calls repeatable, or with -1 random."""
        self._seed = _seed(seed)

    def n_ctx(self) -> int:
        """Give the most tokens in one request."""
        return self._engine.n_ctx

    def n_embd(self) -> int:
        """Give the width of a layer."""
        return self._engine.model.n_embd

    def n_vocab(self) -> int:
        """Give the number of tokens."""
        return len(self._engine.vocab)

    def pooling_type(self) -> int:
        """Give one of the `LLAMA_POOLING_TYPE_` constants."""
        return self._engine.pooling_type

    def token_bos(self) -> int:
        """Give the token that begins a text, or -1."""
        return -1 if (token := self._engine.vocab.bos) is None else token

    def token_eos(self) -> int:
        """Give the token that ends one, or -1."""
        return -1 if (token := self._engine.vocab.eos) is None else token

    def token_nl(self) -> int:
        """Give the token of a newline, or -1."""
        return [-1, *self.tokenize(b"\n", add_bos=False)][-1]

    def close(self) -> None:
        """Free the memory. Calls under way and later ones raise `ClosedError`."""
        self._engine.close()

    @staticmethod
    def logits_to_logprobs(logits: Any, axis: int = -1) -> Logits:
        """Give the logarithm of their softmax."""
        rows = np.asarray(logits, np.float64)
        shifted = rows - rows.max(axis, keepdims=True)
        return np.asarray(shifted - np.log(np.exp(shifted).sum(axis, keepdims=True)), np.float32)

    @staticmethod
    def longest_token_prefix(a: Sequence[int], b: Sequence[int]) -> int:
        """Give how many tokens the two have in common at their start."""
        return common_length(a, b)

    def _call(self, given: Json) -> Call:
        seed = self._next_seed() if given["seed"] is None else _seed(given["seed"])
        return Call(given, self._engine, self._history, self.last_n_tokens_size, seed)

    def _next_seed(self) -> int:
        if self._seed == LLAMA_DEFAULT_SEED:
            return self._seed
        self._seed = seed = random.Random(self._seed).randrange(LLAMA_DEFAULT_SEED)
        return seed


def _arguments(scope: Json) -> Json:
    return {name: value for name, value in scope.items() if name not in ("self", "kwargs")}


def _seed(seed: int | None) -> int:
    """-1 wraps to the value that means random."""
    return checks.integer("seed", -1 if seed is None else seed, -(2**63), 2**64 - 1) % 2**32
