"""What is told of each request: counts, a log record and a span. None holds any of its text."""
