"""Embedding, search and export with a trained model."""
