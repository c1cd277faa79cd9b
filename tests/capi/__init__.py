"""Holds `pyllama.capi` to references that did not come from its generator.

It needs only an installed pyllama, pytest, pyelftools and a compiler, wherever it is copied.
"""
