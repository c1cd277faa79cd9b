"""Whether a job may run beside those that do."""

from collections.abc import Sequence

from pyllama.core.context.traits import Traits
from pyllama.runtime.cache.prefixes import tokens_needed
from pyllama.runtime.jobs import Job


def fits(job: Job, admitted: Sequence[Job], traits: Traits) -> bool:
    if len(jobs := [*admitted, job]) > traits.n_seq:
        return False
    return not admitted or (_fit_the_pool(jobs, traits) and _make_one_wave(jobs, traits))


def _fit_the_pool(jobs: Sequence[Job], traits: Traits) -> bool:
    if traits.kind == "recurrent" or sum(len(job.tokens) for job in jobs) <= traits.cache_tokens:
        return True
    keys = {job.request.key for job in jobs}  # only like ones share a prefix
    groups = ([job.tokens for job in jobs if job.request.key == key] for key in keys)
    return sum(map(tokens_needed, groups)) <= traits.cache_tokens


def _make_one_wave(jobs: Sequence[Job], traits: Traits) -> bool:
    """A context holds one encoder result, so all sources are read in one step."""
    if not traits.has_encoder:
        return True
    is_alike = len({job.request.adapters.key for job in jobs}) == 1
    sources = [len(job.unencoded) for job in jobs]
    return is_alike and all(sources) and sum(sources) <= traits.n_ubatch
