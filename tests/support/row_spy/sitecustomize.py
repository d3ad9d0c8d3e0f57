"""Notes which rows the Llama of a tool learns from, with no change to the tool."""

import json
import os
import runpy
from pathlib import Path

from wrapt import register_post_import_hook

runpy.run_path(str(Path(__file__).parents[1] / "startup/sitecustomize.py"))


def write(rows, gradient):
    """A row that only keeps a node's processes in step has no gradient."""
    with open(Path(os.environ["ROW_SPY"], f"rows-{os.getpid()}"), "a") as file:
        for row in rows[gradient.flatten(1).ne(0).any(1)].tolist():
            print(json.dumps(row), file=file)


def watch(module):
    original = module.LlamaModel.forward

    def forward(self, input_ids=None, *args, **kwargs):
        output = original(self, input_ids, *args, **kwargs)
        if output[0].requires_grad:
            output[0].register_hook(lambda gradient: write(input_ids, gradient))
        return output

    module.LlamaModel.forward = forward


register_post_import_hook(watch, "transformers.models.llama.modeling_llama")
