"""One generation loop, on one worker thread, shared by any number of callers."""
