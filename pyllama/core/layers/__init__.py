"""Looking inside a model while it reads."""
