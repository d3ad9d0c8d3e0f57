"""What a script does to its models amid a run, and a resume must do again: adding and switching adapters, and
unfreezing 16-bit weights, which makes them fp32.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn

from .. import checkpoint
from ..fsdp.precision import HALF
from ..fsdp.prepared_model import find_prepared

KEY = "model_changes"
"""Among a checkpoint's values."""
# They name a module to import or describe this machine, and neither is for a checkpoint to choose.
_NOT_SAVED = ("megatron_config", "megatron_core", "runtime_config", "base_model_name_or_path")


def describe(models: Sequence[nn.Module]) -> list[dict[str, Any]]:
    return [
        {
            "adapters": {name: _as_json(config) for name, config in _adapters_of(model).items()},
            "active": _active_in(model),
            "casts": any(each.casts for each in find_prepared(model)),
        }
        for model in models
    ]


def take_in(models: Sequence[nn.Module], widening: bool = False) -> None:
    """Shard new parameters ahead of the next pass, as a checkpoint needs them. Every process must call this."""
    for prepared in (each for model in models for each in find_prepared(model)):
        prepared.take_in(widening)


def lacks_adapters(models: Sequence[nn.Module], saved: checkpoint.Checkpoint) -> bool:
    return any(_missing(model, own) for model, own in zip(models, saved.values.get(KEY, ()), strict=False))


def repeat(models: Sequence[nn.Module], saved: checkpoint.Checkpoint) -> None:
    """Ahead of `saved.restore`. Every process must call this."""
    described = list(zip(models, saved.values.get(KEY, ()), strict=False))
    for model, own in described:
        for name in _missing(model, own):
            _add_adapter(model, name, own["adapters"][name])
    take_in(models)
    switch_adapters(models, saved)
    wide = saved.widened(checkpoint.Run(models, []))
    # A model goes on computing in 16 bits if some of its weights were still frozen when the first became fp32.
    for names in (wide[:1], wide[1:]) if any(own["casts"] for _, own in described) else (wide,):
        _widen(models, names)


@contextmanager
def keeping_trained(model: nn.Module) -> Iterator[None]:
    """Afterwards the parameters that it had are trained or frozen as before."""
    before = {name: each.requires_grad for name, each in model.named_parameters()}
    yield
    for name, each in model.named_parameters():
        each.requires_grad_(before.get(name, each.requires_grad))


def switch_adapters(models: Sequence[nn.Module], saved: checkpoint.Checkpoint) -> None:
    """This also sets which weights are frozen, in PEFT's own way."""
    for model, own in zip(models, saved.values.get(KEY, ()), strict=False):
        active, adapted = own["active"], model
        if active and active != _active_in(model) and set(active) <= _adapters_of(model).keys():
            if len(active) > 1 and not _is_transformers(model):
                adapted = model.get_submodule("base_model")
            adapted.set_adapter(active if len(active) > 1 else active[0])  # type: ignore[operator]


def _widen(models: Sequence[nn.Module], names: Sequence[str]) -> None:
    if not names:
        return
    narrow = {name: each for name, each in checkpoint.Run(models, []).tensors.items() if each.dtype in HALF}
    before = {name: each.requires_grad for name, each in narrow.items()}
    for name, each in narrow.items():
        each.requires_grad_(name in names)
    take_in(models, widening=True)
    for name, each in checkpoint.Run(models, []).tensors.items():
        each.requires_grad_(before.get(name, each.requires_grad))


def _adapters_of(model: nn.Module) -> dict[str, Any]:
    return adapters if isinstance(adapters := getattr(model, "peft_config", None), dict) else {}


def _is_transformers(model: nn.Module) -> bool:
    """Its own adapters have other methods than those of a `PeftModel`."""
    return callable(getattr(model, "active_adapters", None))


def _active_in(model: Any) -> list[str]:
    if not _adapters_of(model):
        return []
    return list(model.active_adapters() if _is_transformers(model) else getattr(model, "active_adapters", ()))


def _missing(model: nn.Module, saved: Mapping[str, Any]) -> list[str]:
    """A model with no adapter, or with one that the run never had, is another model."""
    own = _adapters_of(model).keys()
    return [name for name in saved["adapters"] if name not in own] if own and own <= saved["adapters"].keys() else []


def _as_json(config: Any) -> dict[str, Any]:
    values = {name: value for name, value in config.to_dict().items() if name not in _NOT_SAVED}
    return json.loads(json.dumps(values, default=lambda each: sorted(each) if isinstance(each, set) else None))


def _add_adapter(model: Any, name: str, values: Mapping[str, Any]) -> None:
    from peft import PeftConfig

    base = next(iter(_adapters_of(model).values())).base_model_name_or_path
    values = {key: value for key, value in values.items() if key not in _NOT_SAVED}
    config = PeftConfig.from_peft_type(**values, base_model_name_or_path=base)
    model.add_adapter(*(config, name) if _is_transformers(model) else (name, config))
