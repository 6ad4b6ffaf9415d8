"""Statistics, tables and figures, computed from stored results without running a model."""
