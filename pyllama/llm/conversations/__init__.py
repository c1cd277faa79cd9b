"""A history that grows turn by turn, runs its tools, and is saved with its cache."""
