"""Atomic files, versioned records, the workspace layout and the weights cache."""
