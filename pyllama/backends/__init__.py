"""The engine's plugins for GPUs and for RPC, which are compiled on the machine that uses them."""

from pyllama.backends.installing import install, remove, status
from pyllama.backends.plugins import Backend, Name

__all__ = ["Backend", "Name", "install", "remove", "status"]
