"""Saves in two phases: every process writes its files, and only when all have does any write the manifest."""

import json
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from torch import Tensor

from ..distributed import agreement, json_values
from ..distributed.topology import Topology
from . import files, snapshot
from .disk_history import DiskHistory
from .manifest import NAME, PARTIAL, REPLACED, RUN, SHARD_FILES, STAGING, Manifest, shard_files
from .model_facts import describe_models
from .ownership import set_aside
from .rotation import inspect, survey
from .tensor_file import write_tensors

_STAGED = ("tensors.safetensors", "values.json")


def save(
    topology: Topology,
    folder: Path,
    run: snapshot.Run,
    values: dict[str, Any],
    write_model_files: Callable[[Path], None],
    identity: str,
    launches: Sequence[str] = (),
) -> dict[int, str]:
    """Every process must call this. A checkpoint that `folder` holds already stays whole until the new one is.

    Each replica's first process calls `write_model_files` with an empty folder. A replica whose disk fails is left
    out, and the others save as if they were the whole run. Gives the cause for each such replica, or raises `Unwritten`
    if none has saved.
    """
    world, replica, disks = topology.world, topology.replica, _Disks(topology, folder)
    run = run.keeping_changed(world)
    frozen = run.fingerprint_frozen(replica)
    with disks.writing():
        if replica.index == 0:
            set_aside(folder, identity)
    found = survey(folder.parent)
    history = DiskHistory.of(folder.parent, {name: each for name, each in found.items() if name != folder.name})
    # Later than its neighbours, whatever the clocks say.
    earlier = [each.id + 1 for each in found.values() if isinstance(each, Manifest)]
    save_id = max(disks.gather(max([time.time_ns(), *earlier])).values())
    staging = folder / f"{STAGING}{world.index}-{save_id}"
    told: dict[str, Any] = {"launches": [f"{RUN}{identity}", *launches], "follows": history.newest_shares}
    try:
        with agreement.together(world), disks.writing():
            tensors, optimizers = snapshot.take(run)
            models = {"models": describe_models(run.models), "versions": agreement.versions("transformers", "peft")}
            packed = json_values.pack(
                values | {"optimizers": optimizers, "narrow": run.narrow_names()} | models, tensors
            )
            if disks.is_sound:
                told |= _stage(staging, tensors, packed, write_model_files if replica.index == 0 else None)
        everyone, described = disks.gather(told), None
        while everyone.keys() != described:  # a disk may have had room for all but the manifest
            manifest, described = _describe(topology, run, frozen, save_id, everyone), everyone.keys()
            with disks.writing():
                if disks.is_sound:
                    (staging / NAME).write_bytes(manifest.encode())
                    files.flush(staging / NAME)
                    files.flush(staging)
            everyone = {rank: everyone[rank] for rank in disks.gather(None)}
    except Exception:
        _discard(staging)
        raise

    if disks.is_sound:
        place = topology.link.index - sum(other < topology.link.index for other in disks.failures)
        with disks.writing():
            _move_up(staging, manifest.shard_files(place, replica.index), told["model_files"])
    else:
        _discard(staging)
    disks.gather(None)
    with disks.writing():
        if disks.is_sound:
            os.replace(staging / NAME, folder / NAME)  # from every process: none knows which others share its disk
            files.flush(folder)
            files.flush(folder.parent)
    disks.gather(None)
    with agreement.together(world):
        for path in folder.glob(f"{STAGING}*") if disks.is_sound else ():
            shutil.rmtree(path, ignore_errors=True)
        for path in folder.glob(SHARD_FILES) if disks.is_sound else ():
            if path.name not in manifest.files:
                path.unlink(missing_ok=True)
    return disks.failures


class Unwritten(OSError):
    def __init__(self, folder: Path, cause: object) -> None:
        super().__init__(
            f"The checkpoint {folder} could not be written: {cause}. Earlier checkpoints are intact; make room on "
            "that disk, or mend its permissions, and resume."
        )
        self.cause = str(cause)


class _Disks:
    """Keeps track of the replicas whose disks have failed in one save."""

    def __init__(self, topology: Topology, folder: Path) -> None:
        self._topology, self._folder = topology, folder
        self._failure: str | None = None
        self.failures: dict[int, str] = {}

    @property
    def is_sound(self) -> bool:
        return self._topology.link.index not in self.failures

    @contextmanager
    def writing(self) -> Iterator[None]:
        """The others hear of a failure in the next `gather`."""
        try:
            with files.disk_errors():
                yield
        except OSError as error:
            self._failure = self._failure or str(error)

    def gather(self, value: Any) -> dict[int, Any]:
        """By rank, the `value` of each process whose replica is still saving. A collective."""
        everyone, replicas = self._topology.world.gather_json([self._failure, value]), self._topology.replica_ranks
        self.failures = {
            number: everyone[rank][0] for number, ranks in enumerate(replicas) for rank in ranks if everyone[rank][0]
        }
        if len(self.failures) == len(replicas):
            raise Unwritten(self._folder, self.failures[self._topology.link.index])
        sound = (ranks for number, ranks in enumerate(replicas) if number not in self.failures)
        return {rank: everyone[rank][1] for ranks in sound for rank in ranks}


def _stage(
    staging: Path, tensors: dict[str, Tensor], packed: Any, write_model_files: Callable[[Path], None] | None
) -> dict[str, Any]:
    """Write one process's files, and give their sizes and checksums."""
    (staging / "model").mkdir(parents=True)
    write_tensors(tensors, staging / _STAGED[0])
    (staging / _STAGED[1]).write_text(json.dumps(packed), encoding="utf-8")
    if write_model_files is not None:
        write_model_files(staging / "model")
    paths = [path for path in (staging / "model").rglob("*") if path.is_file()]
    model_files = {path.relative_to(staging / "model").as_posix(): files.seal(path) for path in paths}
    _keep_aside(staging.parent, model_files, staging / REPLACED)
    return {"files": [files.seal(staging / name) for name in _STAGED], "model_files": model_files}


def _describe(
    topology: Topology, run: snapshot.Run, frozen: dict[str, int], save_id: int, everyone: Mapping[int, Any]
) -> Manifest:
    """`everyone` has what each saving process has told, by rank."""
    replicas, told = [ranks for ranks in topology.replica_ranks if ranks[0] in everyone], everyone.values()
    sizes, partial = list(map(len, replicas)), len(replicas) < topology.link.size
    return Manifest(
        id=save_id,
        replicas=len(replicas),
        shard_size=max(sizes),
        shard_sizes=sizes if len(set(sizes)) > 1 else None,
        launches=sorted({launch for each in told for launch in each["launches"]}) + [PARTIAL] * partial,
        tensors=run.describe_tensors(),
        frozen=frozen,
        optimizers=run.describe_optimizers(),
        files={
            name: entry
            for replica, ranks in enumerate(replicas)
            for shard, rank in enumerate(ranks)
            for name, entry in zip(shard_files(save_id, replica, shard), everyone[rank]["files"], strict=True)
        },
        model_files={
            name: [each["model_files"][name] for each in told if name in each["model_files"]]
            for name in sorted({name for each in told for name in each["model_files"]})
        },
        follows=sorted({share for each in told for share in each["follows"]}),
    )


def _move_up(staging: Path, names: Sequence[str], model_files: Iterable[str]) -> None:
    folder = staging.parent
    for staged, name in zip(_STAGED, names, strict=True):
        os.replace(staging / staged, folder / name)
    files.flush(folder)
    for name in model_files:
        (folder / name).parent.mkdir(exist_ok=True, parents=True)
        os.replace(staging / "model" / name, folder / name)
        files.flush((folder / name).parent)


def _discard(staging: Path) -> None:
    """On a full disk, this gives the room back."""
    shutil.rmtree(staging, ignore_errors=True)
    with suppress(OSError):
        staging.parent.rmdir()


def claim(folder: Path, identity: str, since: int) -> bool:
    """Of replicas that share a disk and cannot reach each other, one may save in `folder`: the first to call this.

    None may if it holds a checkpoint that is later than the time `since`.
    """
    set_aside(folder, identity)
    try:
        (folder / f"{STAGING}claim-{since}").mkdir(parents=True)
    except FileExistsError:
        return False
    if is_saved := isinstance(found := inspect(folder), Manifest) and found.id > since:
        shutil.rmtree(folder / f"{STAGING}claim-{since}", ignore_errors=True)
    return not is_saved


def shelter(topology: Topology, folder: Path, identity: str) -> None:
    """Ahead of a script's own code that writes in `folder`, and may overwrite an earlier save's model files in place.

    Every process must call this.
    """
    with agreement.together(topology.world), _writing(folder):
        if topology.replica.index == 0:
            set_aside(folder, identity)
    with agreement.together(topology.world), _writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        if topology.replica.index == 0 and isinstance(earlier := inspect(folder), Manifest):
            aside = folder / f"{STAGING}{topology.world.index}-copy-{earlier.id}" / REPLACED
            for name in earlier.model_files:
                with suppress(files.Damaged, shutil.SameFileError):
                    (aside / name).parent.mkdir(parents=True, exist_ok=True)
                    files.flush(Path(shutil.copyfile(earlier.model_file(folder, name), aside / name)))


def _keep_aside(folder: Path, names: Iterable[str], aside: Path) -> None:
    """The model's files have the same names in every save, and an earlier save needs its own until this one ends."""
    for name in names:
        with suppress(files.Damaged):
            path = files.inside(folder, name)
            (aside / name).parent.mkdir(parents=True, exist_ok=True)
            try:
                os.link(path, aside / name)
            except OSError:  # not every file system has hard links
                shutil.copyfile(path, aside / name)
            files.flush(aside / name)
            for parent in (aside / name).relative_to(folder).parents:
                files.flush(folder / parent)


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Unwritten(folder, error) from error
