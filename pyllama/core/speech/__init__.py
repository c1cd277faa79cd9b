"""Turning one passage of text into sound, through mtmd's pipelines."""
