"""What an LLM does for those who measure a model."""
