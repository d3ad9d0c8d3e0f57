"""Makes the processes' losses and counts add up to those of one process."""
