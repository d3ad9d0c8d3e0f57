"""Merging in two stages, which keeps a replica's traffic and work the same for any number of replicas.

Each record of a payload has an **owner** among the replicas, and an owner's records are its **range**.
1. Every replica sends each owner its **part**: its records of that range.
2. The owner merges the parts, compresses the result again, and sends that to all.

The owners' results together make the **merged payload**, which every replica applies as if it were a lone one's. It is
the same whoever owns what. All of this works on bytes in host memory, on every kind of device.
"""

from .kinds import Kind, as_merged, bytes_of, runs_in, stages_pay
from .merging import Merger
from .owners import Seats
from .ranges import Ranges

__all__ = ["Kind", "Merger", "Ranges", "Seats", "as_merged", "bytes_of", "runs_in", "stages_pay"]
