"""Makes an unchanged script train with us, where `hf-detonation launch` or `-m hf_detonation` has started it.

`command.py` puts `startup/` on the `PYTHONPATH`, so every interpreter that the command starts runs `hooks.install`.
That imports no library. It waits until the script builds a Trainer or an Accelerator.
"""
