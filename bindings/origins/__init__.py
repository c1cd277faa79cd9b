"""The places that the engine's source comes from. What they give is not yet verified."""
