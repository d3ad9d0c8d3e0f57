"""Lets a script read and write sharded weights and gradients as it would whole ones on one process."""
