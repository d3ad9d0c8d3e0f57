"""Which parameters Muon takes: the layers' matrices, not embeddings or heads. Told by structure, never by name."""

import math
from collections.abc import Iterable, Iterator

from torch import Tensor, nn

from .muon import Matrix

_TABLES = (nn.Embedding, nn.EmbeddingBag)
_LISTS = (nn.ModuleList, nn.Sequential)


def as_matrix(parameter: Tensor, stacked: bool = False) -> Matrix | None:
    """`None` for what is a vector in all but shape."""
    if parameter.ndim < 2:
        return None
    matrix = Matrix(*parameter.shape) if stacked else Matrix(1, len(parameter), math.prod(parameter.shape[1:]))
    if min(matrix.rows, matrix.columns) <= 1:
        return None
    return matrix._replace(columns=2 * matrix.columns) if parameter.is_complex() else matrix


def matrices_of(model: nn.Module) -> dict[int, Matrix]:
    """Every parameter that is a matrix, by `id`. A convolution is one matrix; other 3-D tensors are stacks of them."""
    found = {}
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            if matrix := as_matrix(parameter, parameter.ndim == 3 and not hasattr(module, "kernel_size")):
                found[id(parameter)] = matrix
    return found


def muon_parameter_ids(model: nn.Module) -> set[int]:
    """In a Hugging Face model, the parameters within the body's lists of layers. In another, all but the last matrix.

    Embedding tables, and whatever is tied to one, never count.
    """
    tables = _ids(module for module in model.modules() if isinstance(module, _TABLES))
    if not any(hasattr(type(module), "base_model_prefix") for module in model.modules()):
        matrices = [id(p) for _, p in model.named_parameters(remove_duplicate=False) if p.ndim > 1]
        return set(matrices) - tables - set(matrices[-1:])
    return _ids(module for module in model.modules() if isinstance(module, _LISTS)) - tables - _ids(_heads(model))


def _heads(model: nn.Module) -> Iterator[nn.Module]:
    """A model for a task holds its body under `base_model_prefix`, and its heads beside that."""
    for module in model.modules():
        children, body = dict(module.named_children()), getattr(type(module), "base_model_prefix", None)
        if body in children:
            for name, child in children.items():
                if name != body and not hasattr(type(child), "base_model_prefix"):
                    yield child


def _ids(modules: Iterable[nn.Module]) -> set[int]:
    return {id(parameter) for module in modules for parameter in module.parameters()}
