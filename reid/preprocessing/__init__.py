"""Inputs that are computed once and stored as shards: depth, weather and view masks."""
