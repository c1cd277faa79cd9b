"""Sequences that lose their slots come back from RAM and from disk, and give the same numbers."""

import os
import random
import shutil
import stat

import numpy as np
import pytest
from support import EXACT, TOLERANCE, error_from_fresh, random_tokens, run_python, wait_until
from tiny_lora import tiny_lora
from tiny_models import tiny_model
from tiny_projectors import tiny_projector

import pyllama as pl
from pyllama.core.media.projector import Projector

ASK = {"max_tokens": 3, "logprobs": 2, "temperature": 0, "ignore_eos": True}
FIRST, SECOND, THIRD = (random_tokens(300, seed) for seed in range(3))


def opened(model, **settings):
    return pl.LLM(model, **{"n_ctx": 512, "parallel": 1, **EXACT, **settings})


def cached(llm, prompt, **options):
    return llm.complete(prompt, **ASK | options).usage.cached_tokens


def entries(folder):
    return sorted(folder.glob("*.prompt"))


def test_conversations_take_turns_on_fewer_slots(any_model):
    talks = [random_tokens(150, seed) for seed in range(5)]
    with opened(any_model, parallel=2) as llm:
        for turn in range(3):
            for index, talk in enumerate(talks):
                reply = llm.complete(talk, **ASK)
                assert reply.usage.cached_tokens == (len(talk) - 11 if turn else 0)
                assert error_from_fresh(any_model, talk, reply) < TOLERANCE
                talks[index] = talk + reply.tokens + random_tokens(10, turn)
        assert 3 * 150 < llm.status().ram_tokens < 4 * 150  # each once, and none that has a slot


def test_random_traffic_gives_a_fresh_contexts_numbers(any_model, tmp_path):
    chance, texts = random.Random(5), [FIRST[:200], SECOND[:200]]
    with opened(any_model, parallel=2, cache_tokens=512, cache_dir=tmp_path) as llm:
        llm.complete(FIRST[:200], **ASK)
        llm.complete(SECOND, **ASK), llm.complete(THIRD, **ASK)
        size = llm.status().ram_bytes
    with opened(
        any_model, parallel=2, cache_tokens=512, cache_dir=tmp_path, cache_bytes=size
    ) as llm:
        for step in range(8):
            starts = [chance.choice(texts)[: chance.randrange(60, 260)] for _ in range(3)]
            prompts = [start + random_tokens(chance.randrange(1, 90), step) for start in starts]
            for prompt, reply in zip(prompts, llm.complete_many(prompts, **ASK), strict=True):
                assert error_from_fresh(any_model, prompt, reply) < TOLERANCE
            texts += prompts
            assert llm.status().ram_bytes <= size


def test_ram_is_bounded_and_drops_the_least_recently_used(model):
    with opened(model) as llm:
        cached(llm, FIRST), cached(llm, SECOND)
        one = llm.status().ram_bytes
    with opened(model, cache_bytes=one + one // 2) as llm:
        assert [cached(llm, each) for each in (FIRST, SECOND, THIRD, SECOND, FIRST)] == [
            0,
            0,
            0,
            299,
            0,
        ]
    with opened(model, cache_bytes=0) as llm:
        assert [cached(llm, each) for each in (FIRST, SECOND, FIRST)] == [0, 0, 0]


def test_a_long_shared_start_does_not_cost_the_rest(model):
    one, other = FIRST + SECOND[:100], FIRST + THIRD[:100]
    with opened(model) as llm:
        assert [cached(llm, each) for each in (one, other, one, other)] == [0, 300, 399, 399]


def test_a_restart_finds_its_prompts(any_model, tmp_path):
    folder = tmp_path / "new" / "cache"
    with opened(any_model, cache_dir=folder) as llm:
        cached(llm, FIRST), cached(llm, SECOND)
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert [stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()] == [0o600] * 2
    with opened(any_model, cache_dir=folder) as llm:
        for prompt in (FIRST, SECOND[:250] + THIRD[:5]):
            reply = llm.complete(prompt, **ASK)
            assert reply.usage.cached_tokens >= 300 - 64
            assert error_from_fresh(any_model, prompt, reply) < TOLERANCE


def test_a_running_process_shares_with_another(model, tmp_path):
    script = """
        import sys, pyllama as pl
        from support import EXACT, random_tokens
        llm = pl.LLM(sys.argv[1], n_ctx=512, parallel=1, cache_dir=sys.argv[2], **EXACT)
        print(llm.complete(random_tokens(300, 0), max_tokens=1).usage.cached_tokens)
        llm.complete(random_tokens(300, 1), max_tokens=1)  # and it exits with no close
    """
    with opened(model, cache_dir=tmp_path) as llm:
        cached(llm, FIRST)
        wait_until(lambda: entries(tmp_path))
        assert run_python(script, model.path, tmp_path) == "299\n"
        assert cached(llm, SECOND) == 299


def test_the_folder_is_bounded_and_keeps_others_files(model, tmp_path):
    (tmp_path / "notes.prompt").write_text("mine")
    with opened(model, cache_dir=tmp_path) as llm:
        cached(llm, FIRST[:200]), cached(llm, FIRST)
    [entry, _] = entries(tmp_path)  # the shorter is part of the longer
    with opened(model, cache_dir=tmp_path, cache_dir_bytes=entry.stat().st_size * 5 // 2) as llm:
        cached(llm, SECOND), cached(llm, THIRD)
        wait_until(lambda: not entry.exists())
        assert len(entries(tmp_path)) == 3
        llm.clear_cache()
    assert [path.name for path in tmp_path.iterdir()] == ["notes.prompt"]


def flipped(path):
    data = bytearray(path.read_bytes())
    data[-100] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "a bit": flipped,
    "cut short": lambda path: os.truncate(path, path.stat().st_size // 2),
    "cut in its tokens": lambda path: os.truncate(path, 500),
    "empty": lambda path: path.write_bytes(b""),
    "noise": lambda path: path.write_bytes(np.random.default_rng(0).bytes(9000)),
    "a pipe": lambda path: (path.unlink(), os.mkfifo(path)),
    "no folder": lambda path: shutil.rmtree(path.parent),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=list(DAMAGE))
def test_a_damaged_entry_is_a_miss(model, tmp_path, damage):
    with opened(model, cache_dir=tmp_path / "cache") as llm:
        cached(llm, FIRST)
    with opened(model, cache_dir=tmp_path / "cache") as llm:
        damage(*entries(tmp_path / "cache"))
        reply = llm.complete(FIRST, **ASK)
    assert reply.usage.cached_tokens == 0 and error_from_fresh(model, FIRST, reply) < TOLERANCE


def test_a_foreign_entry_is_a_miss_even_under_the_right_name(model, tmp_path):
    with opened(tiny_model("llama", seed=7), cache_dir=tmp_path) as llm:
        cached(llm, FIRST, max_tokens=1)
    [foreign] = entries(tmp_path)
    with opened(model, cache_dir=tmp_path) as llm:
        assert cached(llm, FIRST, max_tokens=1) == 0
    foreign.replace(*set(entries(tmp_path)) - {foreign})
    with opened(model, cache_dir=tmp_path) as llm:
        assert cached(llm, FIRST) == 0


@pytest.mark.parametrize("tier", ["slots", "ram", "disk"])
def test_only_equal_salts_adapters_and_media_share(model, tmp_path, tier):
    settings = {
        "slots": {"parallel": 8, "cache_tokens": 4096, "cache_bytes": 0},
        "ram": {},
        "disk": {"cache_bytes": 0, "cache_dir": tmp_path},
    }[tier] | {"projector": tiny_projector("vision")}
    red, blue = (
        pl.Image(np.full((32, 32, 3), rgb, np.uint8)) for rgb in ([250, 0, 0], [0, 0, 250])
    )

    def counts(llm):
        with pl.Adapter(model, tiny_lora()) as lora:
            variants = [{}, {"cache_salt": "ada"}, {"cache_salt": "bo"}, {"adapters": lora}]
            asked = [(FIRST, options) for options in variants]
            asked += [([image, "Look. " * 60], {}) for image in (red, blue)]
            return [llm.complete(prompt, **ASK, **options) for prompt, options in asked]

    with opened(model, **settings) as llm:
        cold = counts(llm)
        warm = tier == "disk" or counts(llm)
    if tier == "disk":
        with opened(model, **settings) as llm:
            warm = counts(llm)
    for first, second in zip(cold, warm, strict=True):
        assert first.usage.cached_tokens < 5
        assert second.usage.cached_tokens == second.usage.prompt_tokens - 1
        assert second.logprobs[0].logprob == pytest.approx(first.logprobs[0].logprob, abs=TOLERANCE)


def test_scores_states_and_conversations_keep_to_their_salt(model, tmp_path):
    with opened(model, parallel=4, cache_tokens=2048) as llm:
        llm.score(FIRST, [[400]], cache_salt="ada")
        llm.save_state(tmp_path / "state", SECOND, cache=False)
        llm.load_state(tmp_path / "state", cache_salt="ada")
        assert [cached(llm, each, cache_salt="ada") for each in (FIRST, SECOND)] == [299, 299]
        assert [cached(llm, each) for each in (FIRST, SECOND)] == [0, 0]
        llm.conversation("Be brief. " * 30, cache_salt="ada").save(tmp_path / "talk")
        llm.clear_cache()
        talk = llm.load_conversation(tmp_path / "talk", max_tokens=1)
        assert llm.conversation("Be brief. " * 30, max_tokens=1).send("Hi").usage.cached_tokens == 0
        assert talk.send("Hi").usage.cached_tokens > 90


def test_a_private_request_leaves_nothing_and_clearing_empties_every_tier(any_model, tmp_path):
    with opened(any_model, cache_dir=tmp_path) as llm:
        cached(llm, FIRST, cache=False), cached(llm, SECOND, cache=False)
        assert llm.status().ram_tokens == 0
    assert not list(tmp_path.iterdir())
    with opened(any_model, cache_dir=tmp_path) as llm:
        cached(llm, FIRST), cached(llm, SECOND)
        assert llm.status().ram_tokens
        llm.clear_cache()
        assert (llm.status().ram_bytes, llm.status().cached_tokens) == (0, 0)
    assert not list(tmp_path.iterdir())


def test_a_folder_that_cannot_be_made_is_named(model, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(pl.InvalidArgumentError, match=r"cache_dir=.*file cannot be made"):
        opened(model, cache_dir=tmp_path / "file")


def test_a_private_turn_stays_out_in_later_ones(model, tmp_path):
    with opened(model, cache_dir=tmp_path) as llm:
        talk = llm.conversation(max_tokens=1)
        talk.send("A secret. " * 40, cache=False)
        talk.send("Hi")
    assert not list(tmp_path.iterdir())


def test_encoded_images_are_kept_as_prompts_are(model, monkeypatch):
    image, compute, encoded = pl.Image(np.zeros((32, 32, 3), np.uint8)), Projector._compute, []
    monkeypatch.setattr(Projector, "_compute", lambda *given: encoded.append(1) or compute(*given))

    def is_encoded(**options):
        encoded.clear()
        llm.chat([image, "Look."], max_tokens=0, **options)
        return bool(encoded)

    with opened(model, projector=tiny_projector("vision")) as llm:
        asked = [{"cache": False}, {}, {}, {"cache_salt": "a"}, {"cache_salt": "a"}]
        assert [is_encoded(**options) for options in asked] == [True, True, False, True, False]
        llm.clear_cache()
        assert is_encoded()
