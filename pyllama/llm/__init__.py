"""`LLM`: keywords become options, options a request, and the request's pieces a reply."""
