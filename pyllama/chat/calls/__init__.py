"""Tool calls: a syntax for templates that have none, and a grammar with each tool's whole schema."""
