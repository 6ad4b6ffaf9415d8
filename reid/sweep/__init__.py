"""Sweep files, planning, hyperparameter search, and the driver that runs the planned tasks."""
