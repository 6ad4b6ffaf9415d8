"""Sweep records, results.csv and trial status."""
