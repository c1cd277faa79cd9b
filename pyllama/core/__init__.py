"""Safe objects over the C API. Only this layer touches `lib` or owns native memory."""
