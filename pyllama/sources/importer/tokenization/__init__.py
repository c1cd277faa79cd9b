"""The algorithms by which text becomes tokens, each in the form that the engine wants."""
