"""A model's file: what it says, where its weights go, and loading them."""
