"""Dataset readers, validation, import and the synthetic dataset."""
