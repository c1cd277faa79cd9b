"""`build.py pin`: all of docs/moving-the-pin.md that takes no judgement."""
