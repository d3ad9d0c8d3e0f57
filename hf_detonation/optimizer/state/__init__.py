"""The state of the optimizer: which kinds it has, what a process saves of it, and what all replicas share."""
