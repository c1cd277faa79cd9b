"""What Embedder, Reranker and Classifier share."""
