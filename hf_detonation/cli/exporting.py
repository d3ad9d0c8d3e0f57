"""Joins the shards of a checkpoint into a model that loads without this package."""

import json
import shutil
import tempfile
import warnings
from pathlib import Path

from safetensors import SafetensorError
from torch import Tensor

from .. import checkpoint
from ..checkpoint import Damaged, Manifest, files
from ..checkpoint.shards import SavedReplica
from ..fsdp.model_files import WEIGHT_FOLDERS
from .model_writer import WAY_OUT, write_model


def export(path: Path, output: Path) -> Path:
    """Returns the checkpoint that was taken. Amid a round of local steps, it has the last exchange's weights."""
    if any(output.glob("*.safetensors")) or output.is_file():
        raise ValueError(f"{output} holds weights already; choose a new folder.")
    folder, manifest, replica = _newest_whole(path)
    names = [name for name in manifest.model_files if name not in ("trainer_state.json", WEIGHT_FOLDERS)]
    is_adapter = any(Path(name).name == "adapter_config.json" for name in names)
    state = {} if is_adapter else _whole_weights(folder, manifest, replica)
    places = {} if is_adapter else {".": ""}
    if WEIGHT_FOLDERS in manifest.model_files:
        places = json.loads(manifest.model_file(folder, WEIGHT_FOLDERS).read_bytes())
    output.parent.mkdir(parents=True, exist_ok=True)
    # Only what is known to load appears under the name that was asked for.
    with tempfile.TemporaryDirectory(dir=output if output.is_dir() else output.parent) as temporary:
        draft = Path(temporary)
        for name in names:
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(manifest.model_file(folder, name), draft / name)
        for place, module in places.items():
            if Path(place).is_absolute() or ".." in Path(place).parts:
                raise Damaged(f"{folder / WEIGHT_FOLDERS} names {place!r}, which is no folder inside the model.")
            prefix = f"{module}." if module else ""
            own = {name: state.pop(name) for name in list(state) if name.startswith(prefix)}
            aliases = {alias: own[name] for name in own for alias in manifest.tensors[name].names[1:]}
            write_model(_within(prefix, own), _within(prefix, aliases), draft / place)
        for name in state:
            raise ValueError(f"{folder} does not say in which of the model's files {name} belongs. {WAY_OUT}")
        for path in [path for path in draft.rglob("*") if path.is_file()]:
            (output / path.relative_to(draft)).parent.mkdir(parents=True, exist_ok=True)
            path.replace(output / path.relative_to(draft))
    return folder


def _within(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def _newest_whole(path: Path) -> tuple[Path, Manifest, int]:
    if not path.exists():
        raise ValueError(f"{path} does not exist; check the path.")
    found = {"": checkpoint.inspect(path)} if checkpoint.is_ours(path) else checkpoint.survey(path)
    if not found:
        raise ValueError(f"{path} is no checkpoint of hf_detonation, and holds none; name a folder with manifest.json.")
    problems = [each for each in found.values() if not isinstance(each, Manifest)]
    for newer in (each for each in problems if not isinstance(each, Damaged)):
        raise newer
    manifests = {name: each for name, each in found.items() if isinstance(each, Manifest)}
    for name, manifest in sorted(manifests.items(), key=lambda pair: -pair[1].id):
        try:
            replica = whole_replica(path / name, manifest)
        except Damaged as error:
            problems.append(error)
            continue
        for problem in problems:
            warnings.warn(f"Passed over a checkpoint: {problem}.", stacklevel=2)
        return path / name, manifest, replica
    raise Damaged(f"{problems[0]}. Export another node's copy, or an earlier checkpoint.")


def whole_replica(folder: Path, manifest: Manifest) -> int:
    """One whose files are all there, and match their checksums."""
    for name in manifest.model_files:
        manifest.model_file(folder, name)
    errors = []
    for replica in range(manifest.replicas):
        names = [name for shard in range(manifest.layout[replica]) for name in manifest.shard_files(replica, shard)]
        try:
            for name in names:
                files.verify(folder, name, [manifest.files[name]])
            return replica
        except Damaged as error:
            errors.append((any((folder / name).exists() for name in names), error))
    raise max(errors, key=lambda pair: pair[0])[1]  # that of a replica which this disk does hold


def _whole_weights(folder: Path, manifest: Manifest, replica: int) -> dict[str, Tensor]:
    """Of the first model, if an accelerator had several."""
    try:
        with SavedReplica(folder, manifest, replica) as saved:
            return {name: saved.whole_weight(name) for name in manifest.tensors if not name.partition(":")[0].isdigit()}
    except (SafetensorError, RuntimeError) as error:
        raise Damaged(f"The files of {folder} do not fit its manifest: {error}") from error
