"""What `embed`, `rerank` and `classify` share: rows in, groups through a model, and rows out."""
