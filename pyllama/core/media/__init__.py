"""Images and audio, and the projector that turns them into input embeddings."""
