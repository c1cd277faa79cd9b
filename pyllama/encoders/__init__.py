"""`Embedder`, `Reranker` and `Classifier`, which read whole texts and give numbers."""
