"""Task scheduling, executors and worker processes. The only package that imports Ray."""
