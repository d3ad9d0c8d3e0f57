"""Small training scripts, composed by Hypothesis, that must give what the stock Trainer gives in one process.

| File | Holds |
|---|---|
| `script.py` | What a script is, and how one is drawn |
| `models.py` | The tiny models and their rows |
| `run.py` | What an action can change, and how a process runs a script |
| `setups.py`, `tensors.py`, `losses.py` | The actions |
| `comparison.py` | What must be the same, and how closely |
| `checker.py` | The workers, and how a failing script is made small |

To add an action, write a function under `@action` in one of the three files. A new way to read or write a tensor is
one line in a table of `tensors.py`. To run one script alone, pass the JSON that a failure prints:

    make benchmark-layouts FLAGS="--replay script.json"

The scripts leave out what differs by design: dropout, statistics of a process's own batch such as BatchNorm's, and
clipping or reading gradients across replicas.
"""

from . import setups  # noqa: I001  (actions apply in the order of their definition, and models are changed first)
from . import losses, tensors
from .checker import Checker
from .script import ACTIONS, Script, draw_scripts

__all__ = ["ACTIONS", "Checker", "Script", "draw_scripts", "losses", "setups", "tensors"]
