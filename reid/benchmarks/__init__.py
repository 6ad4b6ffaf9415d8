"""Benchmarks of the code that trials run, beside a reference pipeline that is measured in the same run."""
