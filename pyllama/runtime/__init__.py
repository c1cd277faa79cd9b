"""Runs requests together on one executor. It knows tokens, and nothing of chats or options."""
