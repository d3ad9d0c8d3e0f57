"""How a node catches up with a run and is admitted, and how one leaves."""
