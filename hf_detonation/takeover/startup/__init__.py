"""This folder goes on the `PYTHONPATH`, so it holds only what Python runs as it starts."""
