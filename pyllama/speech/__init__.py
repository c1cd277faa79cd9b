"""`Speaker`, which reads texts of any length aloud."""
