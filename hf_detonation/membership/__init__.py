"""Who is in the run."""
