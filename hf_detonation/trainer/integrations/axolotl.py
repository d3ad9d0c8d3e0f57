"""axolotl's Trainers."""

from .contract import Integration


class Axolotl(Integration):
    def after_training(self) -> None:
        """axolotl saves the model of a Trainer that uses FSDP as its own `fsdp_config` says, and fails without one."""
        if (config := getattr(self._trainer, "axolotl_cfg", None)) is not None:
            whole = dict.fromkeys(("state_dict_type", "final_state_dict_type"), "FULL_STATE_DICT")
            config.fsdp_config, config.fsdp_version = type(config)(whole), None
