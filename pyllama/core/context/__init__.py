"""Reading sequences: the executor, its record of each sequence, and the public objects over it."""
