"""What a Trainer does only in an open run. `run_kinds.InOpenRun` puts these parts in place."""
