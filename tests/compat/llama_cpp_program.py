"""A program for llama-cpp-python. It prints what it sees as JSON, and knows nothing of pyllama.

Its arguments are a generator's file, and perhaps an encoder's.
"""

import inspect
import json
import pickle
import sys
from itertools import islice

import llama_cpp
import numpy as np
from llama_cpp import Llama, LlamaGrammar, LogitsProcessorList, StoppingCriteriaList
from llama_cpp.llama_chat_format import Jinja2ChatFormatter
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

F32 = llama_cpp.GGML_TYPE_F32
SETTINGS = {"verbose": False, "n_threads": 1, "n_threads_batch": 1, "type_k": F32, "type_v": F32}
PROMPT = "The capital of France is"
MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "What is the capital of France?", "avatar": "cat.png"},
]
GREEDY = {"temperature": 0, "max_tokens": 4}
SCHEMA = {"type": "object", "properties": {"city": {"const": "Paris"}}, "required": ["city"]}
FUNCTION = {"name": "visit", "parameters": SCHEMA}


def steady(result):
    """Without what differs from one run to the next."""
    if not isinstance(result, dict):
        return [steady(chunk) for chunk in result]
    kinds = {"id": result["id"].split("-")[0], "created": type(result["created"]).__name__}
    return {**result, **kinds, "model": result["model"].endswith(".gguf")}


def failure(call):
    try:
        call()
    except ValueError as error:
        return ["ValueError", "exceed context window" in str(error)]
    except RuntimeError:
        return ["RuntimeError"]


def signatures():
    for name, method in inspect.getmembers(Llama, inspect.isroutine):
        if name == "__init__" or not name.startswith("_"):
            parameters = inspect.signature(method).parameters.values()
            newer = {"attention_type"}  # than the oldest release that this is run on
            facts = [f"{p.name} {p.kind} {p.default!r}" for p in parameters if p.name not in newer]
            yield f"signature of {name}", "; ".join(facts)


def vocabulary(llm):
    text, end = "Héllo, wörld 🦙\n".encode(), llm.detokenize([llm.token_eos()], special=True)
    tokens = llm.tokenize(text)
    yield "tokenize", [tokens, llm.tokenize(text, add_bos=False), llm.tokenize(b"")]
    yield "special", [llm.tokenize(end), llm.tokenize(end, False, True)]
    spellings = [(tokens,), (tokens[1:],), (tokens[:-2], None, True), (tokens[3:], tokens[:3])]
    yield "detokenize", [repr(llm.detokenize(*arguments)) for arguments in spellings]
    yield "tokenizer", llm.tokenizer().decode(llm.tokenizer().encode("a b"))
    facts = "n_ctx", "n_embd", "n_vocab", "token_bos", "token_eos", "token_nl", "pooling_type"
    yield "facts", [getattr(llm, name)() for name in facts]
    yield "attributes", [llm.chat_format, llm.n_batch, llm.context_params.n_ctx, llm.metadata]


def completions(llm):
    def text(**options):
        return llm(PROMPT, **{"max_tokens": 4, "seed": 7, **options})["choices"][0]["text"]

    yield "completion", steady(whole := llm(PROMPT, **GREEDY))
    yield "after a completion", [llm.n_tokens, list(llm.eval_tokens)]
    yield "default length", llm(PROMPT, temperature=0, logit_bias={500: 99})["usage"]
    yield "from tokens", steady(llm.create_completion(llm.tokenize(PROMPT.encode()), **GREEDY))
    yield "control tokens", llm("<|im_start|>user\nHi<|im_end|>", max_tokens=1)["usage"]
    yield "stream", steady(llm(PROMPT, stream=True, logprobs=1, **GREEDY))
    yield "logprobs", steady(llm(PROMPT, logprobs=2, **GREEDY))
    scored = {"logprobs": 1} if llm.tokenize(b"") else {}  # without BOS, the original's are one off
    yield "echo", steady(llm(PROMPT, echo=True, **scored, **GREEDY))
    yield "stop", steady(llm(PROMPT, stop=whole["choices"][0]["text"][-3:], **GREEDY))
    yield "end token", steady(llm(PROMPT, logit_bias={llm.token_eos(): 99}, **GREEDY))
    yield "sampled", [text(), text(top_k=3, temperature=1.5)]
    # Short, since an older engine draws no number where one candidate is left, and falls out of step.
    yield "top_p", text(top_p=0.5, min_p=0, top_k=0, max_tokens=2)
    yield "typical and mirostat", [text(typical_p=0.5), text(mirostat_mode=2, mirostat_tau=3)]
    liked = {llm.tokenize(PROMPT.encode())[-1]: 30}  # a token of the prompt, which does not count
    for name in ("repeat_penalty", "frequency_penalty", "presence_penalty"):
        yield name, text(temperature=0, logit_bias=liked, **{name: 50})
    grammar = LlamaGrammar.from_string('root ::= "yes" | "no"')
    yield "grammar", text(grammar=grammar, temperature=0, max_tokens=9)
    grammar = LlamaGrammar.from_json_schema(json.dumps(SCHEMA))
    yield "schema", json.loads(text(grammar=grammar, temperature=0, max_tokens=99))
    yield "too long", failure(lambda: llm("word " * 300))
    yield "no embeddings", failure(lambda: llm.embed("word"))


def callbacks(llm):
    seen, length = [], len(llm.tokenize(PROMPT.encode()))

    def second_best(input_ids, scores):
        seen.append([input_ids.tolist(), str(input_ids.dtype), scores.shape, str(scores.dtype)])
        return np.where(scores == scores.max(), -np.inf, scores)

    yield (
        "processor",
        steady(llm(PROMPT, logits_processor=LogitsProcessorList([second_best]), **GREEDY)),
    )
    yield "what it saw", seen
    criteria = StoppingCriteriaList([lambda input_ids, logits: len(input_ids) >= length + 2])
    yield "criteria", steady(llm(PROMPT, stopping_criteria=criteria, **GREEDY))
    yield (
        "criteria in a stream",
        steady(llm(PROMPT, stopping_criteria=criteria, stream=True, **GREEDY)),
    )
    tokens = llm.tokenize(PROMPT.encode())
    yield "criteria in generate", list(llm.generate(tokens, temp=0, stopping_criteria=criteria))


def steps(llm):
    tokens = llm.tokenize(PROMPT.encode())
    yield "generate", [list(islice(llm.generate(tokens, temp=0), 3)), llm.n_tokens]
    yield "going on", next(llm.generate(tokens[1:3], temp=0, reset=False))
    generator = llm.generate(tokens, temp=0)
    next(generator)
    generator.send(tokens[1:3])  # the original then samples from before what was sent
    yield "send", list(llm.eval_tokens)
    llm.reset()
    llm.eval(tokens[:2])
    llm.eval(tokens[2:])
    yield "sample", [llm.sample(temp=0), llm.sample(temp=0, idx=len(tokens) - 2), llm.n_tokens]
    yield "scores", Llama.logits_to_logprobs(llm.scores[: llm.n_tokens])[:, 400:403]
    yield "eval_logits", np.argmax(llm.eval_logits, axis=1)
    state = pickle.loads(pickle.dumps(llm.save_state()))
    llm("Something else", **GREEDY)
    llm.load_state(state)
    llm.eval(tokens[1:2])
    yield "state", [state.n_tokens, llm.input_ids[: llm.n_tokens], llm.sample(temp=0)]
    yield "prefix", Llama.longest_token_prefix([1, 2, 3], [1, 2, 4, 5])


def chats(llm):
    def answer(**options):
        result = llm.create_chat_completion(MESSAGES, temperature=0, max_tokens=150, **options)
        return result["choices"][0]

    yield "chat", steady(llm.create_chat_completion(MESSAGES, **GREEDY))
    yield "after a chat", list(llm.eval_tokens)
    scored = {"logprobs": True, "top_logprobs": 2, **GREEDY}
    yield "chat logprobs", steady(llm.create_chat_completion(MESSAGES, **scored))
    yield "chat stream", steady(llm.create_chat_completion(MESSAGES, stream=True, **scored))
    choice = answer(response_format={"type": "json_object", "schema": SCHEMA})
    yield "response_format", [json.loads(choice["message"]["content"]), choice["finish_reason"]]
    tool = {"type": "function", "function": FUNCTION}
    for name, options in {
        "tools": {"tools": [tool], "tool_choice": tool},
        "functions": {"functions": [FUNCTION], "function_call": {"name": "visit"}},
    }.items():
        message = (choice := answer(**options))["message"]
        [call] = message["tool_calls"]
        call["id"] = type(call["id"]).__name__
        for function in (call["function"], message["function_call"]):
            function["arguments"] = json.loads(function["arguments"])
        yield name, choice


def variants(path):
    template = "{{ bos_token }}{% for m in messages %}{{ m.content }} / {% endfor %}"
    handler = Jinja2ChatFormatter(template, eos_token="END", bos_token="").to_chat_handler()
    for name, settings in {
        "chat_format": {"chat_format": "chatml"},
        "chat_handler": {"chat_handler": handler},
        "rope": {"rope_freq_base": 500.0, "rope_freq_scale": 0.5},
        "draft_model": {"draft_model": LlamaPromptLookupDecoding(), "logits_all": True},
    }.items():
        llm = Llama(path, n_ctx=256, **SETTINGS, **settings)
        if name == "chat_handler":  # whether BOS is added differs on purpose
            llm.create_chat_completion(MESSAGES, max_tokens=1)
            yield name, llm.detokenize(list(llm.eval_tokens)).decode().strip()
        else:
            yield name, steady(llm.create_chat_completion(MESSAGES, **GREEDY))
        llm.close()
    yield "no file", failure(lambda: Llama("no/such-file.gguf"))


def embeddings(path, name, **settings):
    llm = Llama(path, embedding=True, **SETTINGS, **settings)
    texts = ["the cat sat"]  # release 0.3.16 fails on several
    result = llm.create_embedding(texts)
    for row in result["data"]:
        row["embedding"] = np.array(row["embedding"])[..., :4]
    yield f"create_embedding of {name}", {**result, "model": result["model"] == path}
    vector, count = llm.embed(texts[0], normalize=True, return_count=True)
    yield f"embed of {name}", [type(vector).__name__, np.array(vector)[..., :4], count]
    yield f"truncation of {name}", llm.embed("rain " * 600, return_count=True)[1]
    yield f"no truncation of {name}", failure(lambda: llm.embed("rain " * 600, truncate=False))[0]


def main(generator, *encoders):
    llm = Llama(generator, n_ctx=256, logits_all=True, **SETTINGS)
    parts = [part(llm) for part in (vocabulary, completions, callbacks, steps, chats)]
    parts += [signatures(), variants(generator), embeddings(generator, "tokens")]
    parts += [embeddings(generator, "a mean", pooling_type=llama_cpp.LLAMA_POOLING_TYPE_MEAN)]
    parts += [embeddings(encoder, "an encoder") for encoder in encoders]
    lines = (
        f"{json.dumps(name)}: {json.dumps(seen, default=lambda array: array.tolist())}"
        for part in parts
        for name, seen in part
    )
    print("{\n" + ",\n".join(lines) + "\n}")


if __name__ == "__main__":
    main(*sys.argv[1:])
