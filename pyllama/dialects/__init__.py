"""Other programs' JSON, to and from the library's keywords and replies. Nothing here knows HTTP."""
