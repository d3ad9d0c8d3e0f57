"""Channels between processes, their layout in replicas, and checks that the processes agree."""
