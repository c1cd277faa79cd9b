"""What earlier requests have read, and how a new one starts from it."""
