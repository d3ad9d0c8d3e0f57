"""Names the nodes whose disks have failed in a save."""

import warnings
from collections.abc import Mapping
from pathlib import Path

from ..distributed.run import current_run
from ..distributed.topology import Topology


def report_disks(topology: Topology, folder: Path, failures: Mapping[int, str]) -> bool:
    """`failures` has the cause for each replica that has not saved. Tells whether this one has."""
    run, own = current_run(), failures.get(topology.link.index)
    for replica, cause in failures.items():
        node = run.node_name(topology, replica)
        others = "The others have saved it, and all train on" if len(failures) < topology.link.size else "It trains on"
        warnings.warn(
            f"Node {node} could not write {folder.name}: {cause}. {others}. Its earlier checkpoints are intact; make "
            "room on its disk, or mend the permissions.",
            stacklevel=2,
        )
    run.report_trouble(own and f"could not write {folder.name}: {own}")
    return own is None
