"""Reads and writes rows: plain lines, CSV, TSV, JSON Lines, a JSON array and Parquet."""
