"""An OpenAI-compatible HTTP server. `create_app` is its only public name."""

from pyllama.server.app import create_app

__all__ = ["create_app"]
