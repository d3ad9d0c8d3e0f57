"""A recipe's LoRA adapter."""

from dataclasses import dataclass, field
from typing import Any

from ..fsdp.mapped import adding_weights_to


@dataclass
class LoraArguments:
    """With `lora_r` above 0, an adapter is trained in place of the model's own weights."""

    lora_r: int = field(default=0, metadata={"help": "The adapter's rank. With 0, all weights are trained."})
    lora_alpha: int | None = field(default=None, metadata={"help": "Its scale. By default twice the rank."})
    lora_dropout: float = field(default=0.0, metadata={"help": "Dropout on its input."})
    lora_target_modules: list[str] | None = field(default=None, metadata={"help": "By default all linear layers."})
    lora_modules_to_save: list[str] | None = field(default=None, metadata={"help": "Modules that are trained whole."})

    def __post_init__(self) -> None:
        if self.lora_r < 0 or (self.lora_r == 0 and any(vars(self).values())):
            raise ValueError(
                f"lora_r={self.lora_r} makes no adapter; raise it, or leave out the other lora_ arguments."
            )


def with_adapter(model: Any, lora: LoraArguments) -> Any:
    """A causal language model with a new adapter, or as it is if `lora` asks for none."""
    if not lora.lora_r:
        return model
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.lora_r,
        lora_alpha=lora.lora_alpha or 2 * lora.lora_r,
        lora_dropout=lora.lora_dropout,
        target_modules="all-linear" if lora.lora_target_modules in (None, ["all-linear"]) else lora.lora_target_modules,
        modules_to_save=lora.lora_modules_to_save,
    )
    with adding_weights_to(model):
        return get_peft_model(model, config)
