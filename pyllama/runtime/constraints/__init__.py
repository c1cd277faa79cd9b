"""What may come next in a reply."""
