"""Readers, Parquet shards, sampling and batches."""
