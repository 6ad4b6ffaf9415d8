"""Configuration parsing, logging and concurrency helpers."""
