"""What we change in sentence-transformers' trainers and models. Importing this does not import it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from .patching import changed, replace_method
from .torch_internals import uncompiled


def is_their_model(module: nn.Module) -> bool:
    return hasattr(uncompiled(module), "model_card_data")


def replace_checkpoint_loading(trainer: Any, load: Callable[[str], None]) -> None:
    """Its trainer reads the checkpoint to resume from, and the best one, as a saved model."""
    replace_method(trainer, "_load_from_checkpoint", lambda folder, *unused: load(folder))


@contextmanager
def without_example_outputs(model: Any) -> Iterator[None]:
    """Saving runs the model for an example in its card, which one process cannot do alone."""
    with ExitStack() as stack:
        if is_their_model(model):
            card = model.model_card_data
            base: Any = [kind for kind in type(card).__mro__ if "run_usage_snippet" in vars(kind)][-1]
            stack.enter_context(changed(card, "run_usage_snippet", partial(base.run_usage_snippet, card)))
        yield


def save_without_weights(model: Any, folder: Path, write_config: Callable[[Any, Path], None]) -> dict[str, str]:
    """All other files of the model. Gives, for each folder that lacks its weights, the name of their module."""
    places = {}

    def save_config(name: str, module: nn.Module, path: str, **unused: Any) -> None:
        write_config(module, Path(path))
        places[Path(path).relative_to(folder).as_posix()] = name

    def save_module(name: str, original: Callable[..., None], path: str, *args: Any, **kwargs: Any) -> None:
        original(path, *args, **kwargs)
        if (empty := Path(path, "model.safetensors")).exists():
            empty.unlink()
            places[Path(path).relative_to(folder).as_posix()] = name

    with ExitStack() as stack:
        for name, module in list(model.named_modules())[1:]:
            if hasattr(type(module), "save_pretrained"):
                stack.enter_context(changed(module, "save_pretrained", partial(save_config, name, module)))
            elif hasattr(type(module), "save"):
                stack.enter_context(changed(module, "save", partial(save_module, name, module.save)))
                stack.enter_context(changed(module, "state_dict", dict))
        type(model).save(model, str(folder), create_model_card=False)
    return places
