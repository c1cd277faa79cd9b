"""The parts from which tiny_models.py and tiny_projectors.py are built."""
