"""Retrieval and verification metrics, re-ranking, and the evaluation of a model on a dataset."""
