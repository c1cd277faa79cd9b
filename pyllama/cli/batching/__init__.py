"""Answers a file of requests in order, and carries on after a kill."""
