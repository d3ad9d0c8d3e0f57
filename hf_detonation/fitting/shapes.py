"""What memory and time depend on in a model. Only shapes and types are read, so it may be on the meta device."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from torch import Tensor, nn

from .._upstream.library_code import is_pretrained, library_part
from .._upstream.model_internals import has_eager_attention
from .._upstream.model_twins import twin_of
from ..compression.tiling import Shape, is_stack
from ..config.settings import Settings, default_topk, resolve
from ..distributed.parameters import is_packed
from ..optimizer.updates import muon_parameters

_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts")
# bitsandbytes keeps an fp32 scale for every 64 weights of 4 bits.
PACKED_SCALES = 1 + 4 / 32


class Model(NamedTuple):
    shapes: Sequence[Shape]
    """Of its trainable tensors. A tied one counts once."""
    name: str = ""
    frozen_bytes: int = 0
    """Of the other weights that a node shards."""
    packed_bytes: int = 0
    """Of the quantised weights, which each process holds whole on its device."""
    is_narrow: bool = True
    """Whether it was loaded in 16 bits, which the activations between its layers then have too."""
    hidden_share: float = 0.0
    """Of the trainable weights, those that Muon orthogonalises."""
    muon_operations: float = 0.0
    """In a step."""
    active: float = 0.0
    """The weights that a token is multiplied with."""
    outside: int = 0
    """The weights outside its layers, which FSDP gathers together."""
    table: int = 0
    """The weights of its largest table of embeddings."""
    layer: int = 0
    """The weights of its largest layer."""
    layers: int = 0
    width: int = 0
    layer_outputs: float = 0.0
    """What a layer's matrices give for each token."""
    scored_heads: int = 0
    """The heads of an attention that holds its whole matrix of scores."""
    vocabulary: int = 0
    """The logits that it holds for each token."""
    positions: int | None = None
    """The most tokens in a row, if its config says."""
    patch_pixels: int | None = None
    """The pixels in a token of an image, if its config says."""
    twin: Any = None
    """A hollow copy, on which its activations can be measured. It leaves out the code of a script's own."""

    @property
    def trained(self) -> int:
        return sum(map(math.prod, self.shapes))

    @property
    def is_mostly_trained(self) -> bool:
        return 2 * self.trained > self.frozen_bytes + self.packed_bytes

    def settings_for(self, given: Mapping[str, Any]) -> Settings:
        """Give all that apply to a run of this model."""
        return resolve(given, topk=default_topk(self.shapes))

    def operations_per_token(self, sequence_length: int, checkpointing: bool) -> float:
        """A forward pass costs 2 for each weight, the inputs' gradients 2, and those of trainable weights 2 more."""
        products, attention = 2 * self.active, 2 * self.layers * self.width * sequence_length
        return products * (2 + self.is_mostly_trained + checkpointing) + attention * (3.5 + checkpointing)


def shapes_of(model: nn.Module) -> Model:
    parameters = list(model.parameters())
    trained = [each for each in parameters if each.requires_grad and each.numel()]
    frozen = [each for each in parameters if not each.requires_grad]
    hidden, matrices = muon_parameters.muon_parameter_ids(model), muon_parameters.matrices_of(model)
    own = [matrix for each in trained if id(each) in hidden and (matrix := matrices.get(id(each)))]
    tables = [each.weight for each in model.modules() if isinstance(each, nn.Embedding)]
    first = max(tables or parameters, key=Tensor.numel, default=None)
    twin = None
    with suppress(Exception):  # a module may hold anything
        twin = twin_of(library_part(model))
    return _layers_of(model)._replace(
        twin=twin,
        shapes=[tuple(each.shape) for each in trained],
        frozen_bytes=sum(each.nbytes for each in frozen if not is_packed(each)),
        packed_bytes=int(PACKED_SCALES * sum(each.nbytes for each in frozen if is_packed(each))),
        table=max(map(Tensor.numel, tables), default=0),
        is_narrow=first is not None and first.element_size() < 4,
        hidden_share=sum(each.entries for each in own) / max(sum(each.numel() for each in trained), 1),
        muon_operations=sum(each.operations for each in own),
    )


def pretrained_in(model: nn.Module) -> Iterator[Any]:
    """Give the outermost models of transformers, which may lie within an adapter's wrapper or a script's own."""
    if is_pretrained(model):
        yield model
    else:
        for child in model.children():
            yield from pretrained_in(child)


def _layers_of(model: nn.Module) -> Model:
    """Its layers are the members of its outermost lists of modules."""
    inner, lists = next(pretrained_in(model), None), list[str]()
    config = inner and inner.config
    with suppress(ValueError):  # it has several
        config = config and config.get_text_config()
    for name, module in model.named_modules():
        if isinstance(module, nn.ModuleList) and not name.startswith(tuple(lists)):
            lists.append(f"{name}." if name else "")
    experts = _number_in(config, *_EXPERT_COUNTS) or 1
    routed, sizes = (_number_in(config, "num_experts_per_tok") or experts) / experts, Counter[str]()
    active = outputs = 0.0
    for name, parameter in model.named_parameters():
        prefix = next((each for each in lists if name.startswith(each)), None)
        layer = "" if prefix is None else prefix + name.removeprefix(prefix).partition(".")[0]
        sizes[layer] += parameter.numel() * (not is_packed(parameter))
        if parameter.ndim < 2 or "lora_" in name or (prefix is None and lists):
            continue
        shape, used = _unpacked_shape(model, name), routed if "experts" in name and "shared" not in name else 1
        active, outputs = active + used * math.prod(shape), outputs + used * math.prod(shape[: 1 + is_stack(shape)])
    head, outside = inner and inner.get_output_embeddings(), sizes.pop("", 0)
    vocabulary, width = getattr(head, "out_features", 0), getattr(head, "in_features", 0)
    return Model(
        [],
        type(inner or model).__name__,
        active=active + vocabulary * width,
        outside=outside,
        layer=max(sizes.values(), default=0),
        layers=len(sizes) or 1,
        width=_number_in(config, "hidden_size") or width,
        layer_outputs=outputs / max(len(sizes), 1),
        scored_heads=(_number_in(config, "num_attention_heads") or 0) * has_eager_attention(config),
        vocabulary=vocabulary,
        positions=_number_in(config, "max_position_embeddings"),
        patch_pixels=(side := _number_in(config, "patch_size")) and side**2,
    )


def _unpacked_shape(model: nn.Module, name: str) -> Shape:
    """A quantised weight has the shape of its bytes. And GPT-2's linear layers hold their weights transposed."""
    module, shape = model.get_submodule(name.rpartition(".")[0]), tuple(model.get_parameter(name).shape)
    if isinstance(module, nn.Linear):
        return module.out_features, module.in_features
    return shape[::-1] if type(module).__name__ == "Conv1D" else shape


def _number_in(config: Any, *names: str) -> int | None:
    with suppress(RuntimeError):  # it differs between the layers
        return next((own for name in names if isinstance(own := getattr(config, name, None), int) and own > 0), None)
    return None
