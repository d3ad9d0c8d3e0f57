"""Which rows each process trains on in a step."""
