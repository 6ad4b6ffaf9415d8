"""TVRVI's view parser: label formats, training and parser files."""
