"""`FlexDeMo`: when replicas exchange, the exchange itself, and the update that follows.

Begin with `step` in `flexdemo.py`. The rest of the package reaches an optimizer in three ways: the plugin and the
Trainer through `controls.py`, a checkpoint through `Persistence`, and a run through `hooks.py`, which get the
`SharedState`.
"""

from .flexdemo import FlexDeMo

__all__ = ["FlexDeMo"]
