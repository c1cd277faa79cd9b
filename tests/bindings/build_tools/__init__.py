"""Tests of build.py and bindings/ that never compile the engine."""
