"""Every public class has a repr that says what its object holds, whether open or closed."""

import dataclasses
import inspect
from contextlib import ExitStack

import numpy as np
import pytest
import typing_extensions
from encoders.tiny_heads import bert_file, bert_head_file
from support import EXACT, SMOLLM
from test_docstrings import public_objects
from tiny_lora import tiny_lora
from tiny_models import tiny_model
from tiny_speakers import tiny_speaker

import pyllama as pl
from pyllama import samplers
from pyllama._base.reprs import rounded
from pyllama.compat import llama_cpp
from pyllama.langchain import ChatPyllama, PyllamaEmbeddings
from pyllama.prometheus import Collector


def table(own):
    """An object of each class, and what its repr must say. `own` takes those that get closed."""
    model = own(pl.Model(path := tiny_model("llama")))
    llm, name, vocab = own(pl.LLM(model, n_ctx=64, parallel=2, **EXACT)), path.name, model.vocab
    context = own(pl.Context(model, n_ctx=32, n_seq=3, **EXACT))
    (batch := own(pl.Batch(context))).add([1, 2, 3])
    batch.add([4, 5], seq=1)
    context.decode(batch)
    options = {"max_tokens": 2, "ignore_eos": True, "logprobs": 1, "temperature": 0}
    reply = (stream := llm.stream_complete("Hi", **options)).result()
    talk, info = llm.conversation("Be brief."), pl.inspect(path)
    (turn := talk.stream("Hi", **options)).result()
    prompt, head = llm.render("Hello"), bert_head_file()[0]
    rows = np.zeros((model.n_layer - 1, model.n_embd))
    sampler = pl.Sampler(np.copyto, samplers.TopK(7), seed=0)
    embedder = own(pl.Embedder(bert_file(), threads=1))
    speaker = own(pl.Speaker(tiny_speaker("tiny-voca"), threads=1))
    [sound] = speech = speaker.stream("Hi.")
    return [
        (model, f"<Model {name}, llama {model.n_params / 1e6:.3g}M"),
        (info, f"{name}, llama"),
        (info.memory, f"total={info.memory.total}"),
        (vocab, "<Vocab of 32,002 tokens, bos=1, eos=2>"),
        (llm, f"<LLM {name}, n_ctx=64, parallel=2>"),
        (own(pl.LLMPool({"a": path, "b": path}, projector=False)), "<LLMPool 'a', 'b'>"),
        (own(pl.testing.scripted([])), "<ScriptedLLM scripted.gguf, n_ctx="),
        (Collector(llm), "<Collector of 1 model>"),
        (ChatPyllama(llm), f"model=<LLM {name}"),
        (PyllamaEmbeddings(embedder), "<PyllamaEmbeddings of <Embedder"),
        (context, f"<Context {name}, n_ctx=32, n_seq=3>"),
        (batch, "<Batch of 5 tokens in 2 sequences>"),
        (context.memory, "<Memory attention, 5 tokens in 2 sequences>"),
        (context.save(), "<State of 3 tokens"),
        (own(sampler), "<Sampler copyto, TopK(k=7), seed=0>"),
        (own(pl.Adapter(model, tiny_lora())), f"lora.gguf for {name}>"),
        (pl.ControlVector(model, rows), f"a control vector for {name}"),
        (embedder, f"dimensions={model.n_embd}, pooling="),
        (own(pl.Reranker(head, threads=1)), f"<Reranker {head.name}, n_ctx=512>"),
        (own(pl.Classifier(head, threads=1)), "labels=('LABEL_0',)"),
        (speaker, f"<Speaker {speaker.model.path.name}, rate={sound.rate}, 3 voices>"),
        (speech, f"<SpeechStream {len(sound.samples) / sound.rate:.2f} s read, ended>"),
        (talk, f"<Conversation of 3 messages, with {name}>"),
        (turn, "<Turn ended (length)>"),
        (talk.fork().stream("Hi"), "<Turn not begun>"),
        (stream, f"<Stream {stream.id}, 2 tokens, ended (length)>"),
        (llm.watch(), f"<StatusStream of {name}, watching>"),
        (llm.status(), "parallel=2"),
        (reply, repr(reply.text)),
        (next(stream), f"tokens=[{reply.tokens[0]}]"),
        (reply.usage, "completion_tokens=2"),
        (reply.timings, f"prompt={reply.timings.prompt}"),
        (reply.logprobs[0], f"token={reply.tokens[0]}"),
        (prompt, "Hello"),
        (prompt.reply_format, "assistant"),
        (llm.template_info, "is_jinja=True"),
        (llm.modalities, "vision=False"),
        (llama_cpp.Llama(path, vocab_only=True), f"<Llama {name}, n_ctx=512>"),
        (llama_cpp.LlamaGrammar.from_string('root ::= "a"'), "root ::="),
        (llama_cpp.LlamaRAMCache(1000), "of up to 1,000 bytes"),
        (llama_cpp.LlamaDiskCache(capacity_bytes=1000), "of up to 1,000 bytes"),
        (llama_cpp.LogitsProcessorList([np.add]), "add"),
        (llama_cpp.StoppingCriteriaList([np.add]), "add"),
        (pl.Raw("<s>"), "Raw('<s>')"),
        (pl.Image(np.zeros((2, 3), np.uint8)), "<Image 3x2>"),
        (pl.Video([np.zeros((2, 3), np.uint8)] * 4), "<Video 3x2, 4 frames"),
        (pl.Audio(np.zeros(4000), rate=8000), "<Audio 0.50 s>"),
        (pl.ContextFullError("no room", 9, 8), "no room"),
        (samplers.Grammar(vocab, 'root ::= "a"'), "root ::="),
    ]


def made_up(cls):
    """For a record or an error, whose repr shows its values: each is its field's name in capitals."""
    if issubclass(cls, Exception):
        return cls("what happened"), "what happened"
    if issubclass(cls, tuple):
        return (record := cls(*map(str.upper, cls._fields))), f"{cls._fields[0]}={record[0]!r}"
    assert dataclasses.is_dataclass(cls), f"{cls.__name__} needs a row in the table"
    vars(record := object.__new__(cls)).update(
        {f.name: f.name.upper() for f in dataclasses.fields(cls)}
    )
    shown = (f"{f.name}={f.name.upper()!r}" for f in dataclasses.fields(cls) if f.repr)
    return record, next(shown, "()")


def test_every_public_class_says_what_it_holds():
    classes = {
        value
        for value in public_objects().values()
        if inspect.isclass(value) and not typing_extensions.is_typeddict(value)  # a plain dict
    }
    owned = []
    with ExitStack() as stack:
        rows = table(lambda value: owned.append(value) or stack.enter_context(value))
        rows += map(made_up, classes - {type(value) for value, _ in rows})
        for value, said in rows:
            assert type(value).__name__ in repr(value) and said in repr(value)
            assert " at 0x" not in repr(value) and len(repr(value)) < 600
    for value, _ in rows:
        assert type(value).__name__ in repr(value)
    assert [value for value in owned if not repr(value).endswith(", closed>")] == []


def test_a_model_is_called_by_its_real_size():
    with pl.Model(SMOLLM) as model:
        assert model.description.startswith("llama 135M ") and model.description in repr(model)


@pytest.mark.parametrize(
    ("count", "text"), [(999, "999"), (999_999_999, "1B"), (8_030_261_248, "8.03B")]
)
def test_counts_are_rounded(count, text):
    assert rounded(count) == text
