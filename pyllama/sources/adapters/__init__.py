"""A LoRA, by any of its names and in either of its forms, becomes one that the engine takes."""
