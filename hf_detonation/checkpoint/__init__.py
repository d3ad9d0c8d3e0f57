"""Checkpoints that each node writes to its own disk.

This is format 3. Every later release must open it and the earlier ones, and `tests/fixtures` holds samples. A newer
format is refused by its number. Nothing in a checkpoint is a pickle, and loading never follows a name or a symbolic
link out of its folder.

The files:
- `manifest.json` describes the checkpoint, and is the same on every node.
- `replica-R-shard-S-ID.safetensors` holds one process's tensors.
- `replica-R-shard-S-ID.json` holds its other values: the optimizer's progress, the scheduler, the loss scaler, the
  random state, the place in the data, and the Trainer's state. To tell what a resumed run changes, it may also hold
  the models' configs (`models`), the libraries' `versions`, the arguments (`setup`), an open run's settings and data
  (`run`), and each optimizer's `first_rates`. An optimizer without `presets_bits: false` may give its method's
  `value_bits` to every replicator.
  An optimizer may have this node's `memory` and the run's `weight_bits`, which are otherwise `fp32` and 32.
  An optimizer may have `buffers`, the state of `optimizer/model/buffers.py`, with this process's own values.
  To repeat what a run has changed, it may hold the names of the 16-bit parameters (`narrow`), each parameter group's
  `own_settings`, and the adapters with their configs (`model_changes`).
  Where an open run has dealt the rows, the place in the data has a `deal`: the `Ledger` of `plugin/dealing/dealer.py`.
- `config.json`, `trainer_state.json` and the like hold the model's configs, the tokenizer, an adapter, and the
  Trainer's state for people to read.
- `.copied`, which is empty, marks a copy from another node's disk.

The keys of the manifest:
- `format_version` is 3.
- `id` is the time of the save in nanoseconds, raised if needed to be later than that of the checkpoints beside it.
- `replicas` and `shard_size` give the layout. If the replicas are unequal, `shard_sizes` gives the size of each, and
  `shard_size` the largest.
- `launches` has an entry `identity ID`, which a run keeps through every resume; without one, the identity is
  `saved-` and the `id`. Other entries let a restarted command recognise its own checkpoints. Replicas that have lost
  each other, or that leave, save a checkpoint each, as runs of one replica. Those that hold the same shared state may
  share an entry `fellows ...`. `without some replicas` says that those whose disks failed are left out.
- `tensors` gives, by name, the shape, whether it is sharded, whether it is trained, and all its names if it is tied.
- `frozen` gives, by name, a fingerprint of each frozen weight that is left out. Resuming on other frozen weights is an
  error, or a warning if less than half of them differ. A fingerprint below 2 ** 64 is the plain sum of the bits alone.
- `optimizers` gives each optimizer's settings, and the names in its parameter groups.
- `files` gives the size and SHA-256 of every process's two files, whichever node holds them.
- `model_files` gives the same for the other files, with an entry per replica.
- `follows`, which may be absent, names what the saving disks held of the checkpoint before, as `replica-R-ID`.
- `sha256` is the checksum of the other keys, as `json.dumps(..., sort_keys=True)` writes them.

The keys of the tensors:
- `weights/NAME` is a parameter or a buffer as all replicas share it. A complex one has pairs of reals
  along a last axis, which its shape in the manifest leaves out.
- `own-weights/NAME` is this replica's own copy, in the middle of a round of local steps.
- `optimizer-I/KIND/NAME` is optimizer state. KIND is one of these:
  - `momentum`, in fp32 or bf16; `exp_avg`, `exp_avg_sq`, `velocity` or `outer_velocity`;
  - `own_moves`, the int8 steps of `compression/rounding.py` that lead from the weights to this replica's guess;
  - `scales`, the running means of `compression/kernels/contract.py`, with a row for each block, band after band;
  - `marks`, for each row 0 if it rests, and otherwise 1 or 2 as in `marks.py`; and `own_marks`, which is not
    0 for the rows that this replica has seen and not yet told;
  - `columns` and `own_columns`, the same for the columns. Without `columns`, all of them count as 1;
  - for a matrix with holes, the tables of bits `mask`, `own_mask` and `own_mask_pending_EXCHANGE`, and `disputes`,
    `probe`, `common_marks` and `common_columns`, which `optimizer/idle_weights/masks.py` defines;
  - for an exchange that is applied at step N, its direction `pending_N`, its notes `marks_pending_N` and
    `columns_pending_N`, and this replica's own direction `own_pending_N` if it is still to look ahead along that.
- `optimizer-I/errors/BUCKET/records` and `.../values` are the error memory of `compression/stages/merging.py`, if this
  process owns blocks. BUCKET is a checksum of what the bucket holds, and a run that has no such bucket drops them.
- `values/N` is a tensor that the JSON file refers to as `{"$type": "tensor", "value": "values/N"}`. `$type` also marks
  tuples, sets and the like.

`disputes`, `probe` and the kinds of columns are not cut: each entry is the largest that any process holds. Any
other sharded tensor is cut along its first axis, as by `torch.chunk`; with a `shard_size` of 1, into one part. Under
`demo` and `topk`, the momentum, the scales and the pending directions are cut instead into the rows that each process
owns, which `compression/tiling.py` defines. A momentum is flat. Under those two it lists the blocks of the bands inside
the shard, and then those of the straddling band. Either part has the full blocks, then the right edge, the bottom edge
and the corner, each block row by row; a stack whose matrices do not end with a band has that for each matrix. Under
`demo` a block holds its DCT coefficients.

Format 2 is read as it is. It has no bf16 state, moves, columns, masks, buffers or deal.

Format 1 also differs in three ways, which reading mends. Its blocks tile each shard by itself, a stack as one matrix of
`shape[0]` rows, and all is cut as the weights are. It has no marks, so every row counts as marked. And its settings
lack the `LATER_SETTINGS` of `config/settings.py`.

A save commits in three steps, so that an interrupted one never harms an earlier checkpoint:
1. Each process writes its files in a folder `.unfinished-*`, and flushes them. An earlier save's model files get a
   second name in `.unfinished-*/replaced`, where a reader looks if a file does not fit the manifest. The processes
   exchange sizes and checksums, and each writes the manifest there too, for the replicas that have succeeded.
2. They move their files into place. The shards' names hold the `id`, so they replace nothing.
3. Each renames the manifest into place. Only then are an earlier save's shards removed, and old checkpoints rotated
   out. Once one disk has the new manifest, the checkpoint is whole on the others too, which hold it in `.unfinished-*`.
"""

from typing import TYPE_CHECKING

from .copies import files_of_copy, place_copy
from .files import Damaged
from .manifest import COPIED, FELLOWS, PARTIAL, Manifest, is_ours, never_finished
from .manifest import NAME as MANIFEST
from .ownership import RUN_FILE, new_identity, owner_of, set_aside
from .rotation import inspect, number_of, remove, rotate, survey

if TYPE_CHECKING:
    from .choosing import Choice, choose
    from .frozen_base import note_frozen
    from .reading import Checkpoint
    from .snapshot import Run
    from .writing import Unwritten, claim, save, shelter
else:

    def __getattr__(name: str) -> object:
        """The names that need torch load on first use. A node's `launch` only hands files out."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from . import choosing, frozen_base, reading, snapshot, writing

        modules = (choosing, frozen_base, reading, snapshot, writing)
        return next(getattr(each, name) for each in modules if hasattr(each, name))


__all__ = [
    "COPIED",
    "FELLOWS",
    "MANIFEST",
    "PARTIAL",
    "RUN_FILE",
    "Checkpoint",
    "Choice",
    "Damaged",
    "Manifest",
    "Run",
    "Unwritten",
    "choose",
    "claim",
    "files_of_copy",
    "inspect",
    "is_ours",
    "never_finished",
    "new_identity",
    "note_frozen",
    "number_of",
    "owner_of",
    "place_copy",
    "remove",
    "rotate",
    "save",
    "set_aside",
    "shelter",
    "survey",
]
