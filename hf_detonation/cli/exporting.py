"""Joins the shards of a checkpoint into a model that loads without this package."""

import json
import shutil
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from .. import checkpoint
from ..checkpoint import Damaged, Manifest, files
from ..checkpoint.shards import SavedReplica


def export(path: Path, output: Path) -> Path:
    """Returns the checkpoint that was taken. Amid a round of local steps, it has the last exchange's weights."""
    if any(output.glob("*.safetensors")) or output.is_file():
        raise ValueError(f"{output} holds weights already; choose a new folder.")
    folder, manifest, replica = _newest_whole(path)
    names = [name for name in manifest.model_files if name != "trainer_state.json"]
    is_adapter = any(Path(name).name == "adapter_config.json" for name in names)
    state = {} if is_adapter else _whole_weights(folder, manifest, replica)
    output.mkdir(parents=True, exist_ok=True)
    for name in names:
        (output / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(files.inside(folder, name), output / name)
    if not is_adapter:
        _write_model(state, manifest, output)
    return folder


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
            replica = _whole_replica(path / name, manifest)
        except Damaged as error:
            problems.append(error)
            continue
        for problem in problems:
            warnings.warn(f"Passed over a checkpoint: {problem}.", stacklevel=2)
        return path / name, manifest, replica
    raise Damaged(f"{problems[0]}. Export another node's copy, or an earlier checkpoint.")


def _whole_replica(folder: Path, manifest: Manifest) -> int:
    for name, entries in manifest.model_files.items():
        files.verify(folder, name, entries)
    errors = []
    for replica in range(manifest.replicas):
        names = [name for shard in range(manifest.shard_size) for name in manifest.shard_files(replica, shard)]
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
            return {
                name: saved.read(f"weights/{name}", info, 0, 1).view(info.shape).clone()
                for name, info in manifest.tensors.items()
                if not name.partition(":")[0].isdigit()
            }
    except (SafetensorError, RuntimeError) as error:
        raise Damaged(f"The files of {folder} do not fit its manifest: {error}") from error


def _write_model(state: dict[str, Tensor], manifest: Manifest, output: Path) -> None:
    """Through the model's class if transformers has it, since that may give the weights other names in a file."""
    aliases = {alias: tensor for name, tensor in state.items() for alias in manifest.tensors[name].names[1:]}
    config = json.loads(path.read_bytes()) if (path := output / "config.json").exists() else {}
    kind: Any = getattr(transformers, config.get("architectures", [""])[0], None)
    if "auto_map" in config or transformers.PreTrainedModel not in getattr(kind, "__mro__", ()):
        _write_plainly(state, aliases, output)
        return
    generation = path.read_bytes() if (path := output / "generation_config.json").exists() else None
    with torch.device("meta"):
        model = kind(kind.config_class.from_pretrained(output))
    ours, plain = ({(name, each.shape) for name, each in own.items()} for own in (state | aliases, model.state_dict()))
    if ours != plain:
        warnings.warn(
            f"{min(ours ^ plain)[0]} is not as in a plain {kind.__name__}. If the script changed the model after "
            "building it, do so again before loading these weights.",
            stacklevel=2,
        )
        _write_plainly(state, aliases, output)
        return
    model.save_pretrained(output, state_dict=state | aliases)
    if generation is not None:
        (output / "generation_config.json").write_bytes(generation)


def _write_plainly(state: dict[str, Tensor], aliases: dict[str, Tensor], output: Path) -> None:
    copies = {alias: tensor.clone() for alias, tensor in aliases.items()}
    save_file(state | copies, output / "model.safetensors", {"format": "pt"})
