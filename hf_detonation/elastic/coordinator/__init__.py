"""The meeting point of an open run."""
