"""Where the results of rows go, and how a later run finds them again."""
