"""What an LLM is made of: its executors, its cache and its projector."""
