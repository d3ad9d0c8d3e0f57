"""Saves in two phases: every process writes its files, and only when all have does any write the manifest."""

import json
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from ..distributed import agreement, json_values
from ..distributed.topology import Topology
from . import files, snapshot
from .disk_history import DiskHistory
from .manifest import NAME, REPLACED, SHARD_FILES, STAGING, Manifest, shard_files
from .model_facts import describe_models
from .rotation import inspect, survey
from .tensor_file import write_tensors


def save(
    topology: Topology,
    folder: Path,
    run: snapshot.Run,
    values: dict[str, Any],
    write_model_files: Callable[[Path], None],
    launches: Sequence[str] = (),
) -> None:
    """Every process must call this. A checkpoint that `folder` holds already stays whole until the new one is.

    Each replica's first process calls `write_model_files` with an empty folder.
    """
    world, replica = topology.world, topology.replica
    frozen = run.fingerprint_frozen(replica)
    found = survey(folder.parent)
    history = DiskHistory.of(folder.parent, {name: each for name, each in found.items() if name != folder.name})
    # Later than its neighbours, whatever the clocks say.
    earlier = [each.id + 1 for each in found.values() if isinstance(each, Manifest)]
    save_id = max(own for (own,) in world.gather_numbers([max([time.time_ns(), *earlier])]))
    staging = folder / f"{STAGING}{world.index}-{save_id}"
    names = shard_files(save_id, topology.link.index, replica.index)
    try:
        with agreement.together(world), _writing(folder):
            tensors, optimizers = snapshot.take(run)
            models = {"models": describe_models(run.models), "versions": agreement.versions("transformers", "peft")}
            packed = json_values.pack(values | {"optimizers": optimizers} | models, tensors)
            (staging / "model").mkdir(parents=True)
            write_tensors(tensors, staging / names[0])
            (staging / names[1]).write_text(json.dumps(packed), encoding="utf-8")
            own = {name: files.seal(staging / name) for name in names}
            if replica.index == 0:
                write_model_files(staging / "model")
            paths = [path for path in (staging / "model").rglob("*") if path.is_file()]
            model_files = {path.relative_to(staging / "model").as_posix(): files.seal(path) for path in paths}
            _keep_aside(folder, model_files, staging / REPLACED)
            for name in names:
                os.replace(staging / name, folder / name)
            files.flush(folder)
    except Exception:
        shutil.rmtree(staging, ignore_errors=True)
        for name in names if folder.is_dir() else ():  # on a full disk, this gives the room back
            (folder / name).unlink(missing_ok=True)
        raise

    told = {"files": own, "model_files": model_files, "launches": list(launches), "follows": history.newest_shares}
    everyone = world.gather_json(told)
    manifest = Manifest(
        id=save_id,
        replicas=topology.link.size,
        shard_size=max(topology.shard_sizes),
        shard_sizes=topology.shard_sizes if len(set(topology.shard_sizes)) > 1 else None,
        launches=sorted({launch for each in everyone for launch in each["launches"]}),
        tensors=run.describe_tensors(),
        frozen=frozen,
        optimizers=run.describe_optimizers(),
        files={name: entry for each in everyone for name, entry in each["files"].items()},
        model_files={
            name: [each["model_files"][name] for each in everyone if name in each["model_files"]]
            for name in sorted({name for each in everyone for name in each["model_files"]})
        },
        follows=sorted({share for each in everyone for share in each["follows"]}),
    )
    with agreement.together(world), _writing(folder):
        (staging / NAME).write_bytes(manifest.encode())
        files.flush(staging / NAME)
        files.flush(staging)
        for name in model_files:
            (folder / name).parent.mkdir(exist_ok=True, parents=True)
            os.replace(staging / "model" / name, folder / name)
            files.flush((folder / name).parent)
    with agreement.together(world), _writing(folder):
        os.replace(staging / NAME, folder / NAME)  # from every process: none knows which others share its disk
        files.flush(folder)
        files.flush(folder.parent)
    with agreement.together(world):
        for path in folder.glob(f"{STAGING}*"):
            shutil.rmtree(path, ignore_errors=True)
        for path in folder.glob(SHARD_FILES):
            if path.name not in manifest.files:
                path.unlink(missing_ok=True)


def claim(folder: Path, since: int) -> bool:
    """Of replicas that share a disk and cannot reach each other, one may save in `folder`: the first to call this.

    None may if it holds a checkpoint that is later than the time `since`.
    """
    try:
        (folder / f"{STAGING}claim-{since}").mkdir(parents=True)
    except FileExistsError:
        return False
    if is_saved := isinstance(found := inspect(folder), Manifest) and found.id > since:
        shutil.rmtree(folder / f"{STAGING}claim-{since}", ignore_errors=True)
    return not is_saved


def shelter(topology: Topology, folder: Path) -> None:
    """Ahead of a script's own code that writes in `folder`, and may overwrite an earlier save's model files in place.

    Every process must call this.
    """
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
    except (OSError, SafetensorError) as error:
        raise OSError(
            f"The checkpoint {folder} could not be written: {error}. Earlier checkpoints are intact; make room on "
            "that disk, or mend its permissions, and resume."
        ) from error
