"""The converter of llama.cpp itself, for projectors and for what our importer does not know."""
