"""Guesses at a request's next tokens, so that one step can check several."""
