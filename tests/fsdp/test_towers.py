"""The rule that finds a model's encoders of images and sound, on every multimodal family of transformers."""

import torch
import transformers
from processes import run
from transformers.models.auto import modeling_auto

from hf_detonation._upstream.model_internals import block_class_names
from hf_detonation.fsdp.wrap_policy import modules_to_wrap

FAMILIES = dict(modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES)
FAMILIES |= modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
TOWER_WORDS = ("vision", "visual", "image", "video", "audio", "speech")
DEPTHS = ("num_hidden_layers", "depth", "num_layers", "encoder_layers", "decoder_layers")
NO_BLOCKS = {"git", "udop"}  # they name none


def configs_in(config):
    yield config
    for value in vars(config).values():
        if isinstance(value, transformers.PretrainedConfig):
            yield from configs_in(value)


def build(family):
    """With two layers if that works. `None` if the family's default config does not, or needs another package."""
    for shallow in (True, False):
        try:
            config = transformers.AutoConfig.for_model(family)
            for each in configs_in(config) if shallow else ():
                vars(each).update({name: 2 for name in DEPTHS if isinstance(vars(each).get(name), int)})
            with torch.device("meta"):
                return getattr(transformers, FAMILIES[family])(config)
        except (AttributeError, ImportError, KeyError, TypeError, ValueError):
            continue
    return None


def wrapped_blocks():
    """For each family that reads text, the names of the modules that are gathered on their own."""
    transformers.logging.set_verbosity_error()
    found = {}
    for family in FAMILIES:
        if (model := build(family)) is not None and model.main_input_name == "input_ids":
            names = block_class_names(model)
            blocks = set(modules_to_wrap(model, lambda module, names=names: type(module).__name__ in names, True))
            found[family] = [name for name, module in model.named_modules() if module in blocks]
    return found


def test_every_family_has_its_text_blocks_wrapped_and_its_towers_left_with_the_root():
    (found,) = run(wrapped_blocks)
    assert len(found) >= 95 and {"qwen2_5_vl", "idefics", "exaone4_5", "step3p7", "llava"} <= found.keys()
    assert {family for family, names in found.items() if not names} == NO_BLOCKS
    # The rule reads configs and declarations. The modules' names are an independent witness.
    assert [name for names in found.values() for name in names if any(word in name for word in TOWER_WORDS)] == []
