"""Data that can only be read in order. The processes train on the rows that one process would read, each once.

`shares` gives a process its rows under a launcher, and `sharers` finds out who reads the same stream. `pacing` keeps
the processes in step, and `unequal_batches` trains on the last batches, which differ in size.
"""
