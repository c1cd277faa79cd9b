"""Text and tokens: vocabularies, chat templates and grammars."""
