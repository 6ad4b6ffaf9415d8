"""The `clean` and `doctor` commands."""
