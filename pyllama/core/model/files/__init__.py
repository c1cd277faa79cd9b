"""A model as it lies on disk: its header, and whether its weights are damaged or have changed."""
