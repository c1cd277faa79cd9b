"""From users' messages to the tokens of a prompt."""
