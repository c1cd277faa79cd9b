"""From a row of numbers to a token, a log-probability or a unit vector."""
