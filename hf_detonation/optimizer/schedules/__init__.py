"""When replicas exchange: in every step, or after a round of local steps, at once or with a delay."""
