"""What applications call: each class does one job with one model."""
