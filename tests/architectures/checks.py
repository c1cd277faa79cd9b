"""Which checks an architecture gets, and running them."""

import sys
import traceback
from collections.abc import Callable

from architectures import editing, embedding, reading
from architectures.matrix import MATRIX, Architecture
from architectures.subject import Subject

Check = Callable[[Subject], None]


def loads(subject):
    assert subject.model.architecture == subject.architecture.name, subject.model.architecture
    with subject.context() as context:
        assert context.memory.kind == subject.architecture.memory, context.memory.kind


_BY_ROLE: dict[str, dict[str, list[Check]]] = {
    "generator": {
        "loads": [loads, reading.one_token_shows],
        "batched": [reading.batched_equals_alone, reading.requests_together_equal_alone],
        "cached": [reading.cached_equals_fresh],
        "restored": [reading.restored_equals_uninterrupted],
    },
    "encoder-decoder": {
        "loads": [loads, reading.one_token_shows, reading.the_source_shows],
        "batched": [reading.batched_equals_alone, reading.waves_equal_alone],
        "cached": [reading.decoding_in_steps_equals_fresh],
    },
    "encoder": {
        "loads": [loads, embedding.a_later_token_shows, embedding.llm_is_refused],
        "batched": [embedding.packed_rows_equal_alone, embedding.packed_pools_equal_alone],
    },
    "audio decoder": {
        "loads": [loads, embedding.a_later_token_shows, embedding.llm_is_refused],
        "one at a time": [
            embedding.codes_become_frames_a_sequence_at_a_time,
            embedding.packing_is_refused,
        ],
    },
}


def checks_for(architecture: Architecture) -> dict[str, list[Check]]:
    """Grouped under the names that the documentation gives them."""
    return {
        **_BY_ROLE[architecture.role],
        "memory": [*_memory_checks(architecture), _state_check(architecture)],
    }


def _state_check(architecture: Architecture) -> Check:
    if not architecture.saves:
        return reading.saving_is_refused
    if architecture.refuses_embeddings:
        return reading.embeddings_are_refused
    return reading.restoring_needs_no_replay


def _memory_checks(architecture: Architecture) -> list[Check]:
    if architecture.memory == "none":
        return [embedding.there_is_no_memory_to_edit]
    checks = [editing.copy_a_sequence, editing.remove_keep_and_clear]
    if architecture.edits_parts:
        checks += [editing.remove_and_copy_parts, editing.remove_the_middle]
    else:
        checks += [editing.parts_are_refused]
    if architecture.moves_positions:
        checks += [editing.shift_a_copy, editing.divide_undoes_spreading]
    else:
        checks += [editing.moving_is_refused]
    if architecture.window:
        checks += [editing.rewind_an_overwritten_window]
    return checks


def run(name: str) -> None:
    """Print each check that passes. A failure goes to stderr, and hides none of the others."""
    subject = Subject(MATRIX[name])
    for group in checks_for(subject.architecture).values():
        for check in group:
            try:
                check(subject)
            except Exception:
                traceback.print_exc(file=sys.stderr)
            else:
                print(check.__name__, flush=True)
