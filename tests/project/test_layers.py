"""Imports point one way, and the public surface is what the docs promise."""

import ast
import sys

from processes import ROOT, succeed

import hf_detonation

# From the bottom up. A module may import only from earlier lines.
CORE = [
    ["checks", "wire", "link", "updates", "parameters", "exact", "patching"],
    ["settings", "buckets", "topology", "guards", "muon", "shared_weights"],
    ["config", "drift", "kernels", "hidden", "progress"],
    ["replicators"],
    ["exchange", "slots"],
    ["stepper"],
    ["schedules"],
    ["meter", "costs"],
    ["optimizer"],
    ["checkpoint", "random_state", "restarts", "termination"],
]
ABOVE = [
    ["_compat", "units", "precision", "callbacks", "groups", "token_count", "data_order", "exporting"],
    ["streams", "quantised", "block_order", "step_counts"],
    ["launch", "sharding", "saving", "refusals"],
    ["model_files", "loop_loaders", "bindings"],
    ["loop_state", "resumable", "evaluating"],
    ["preparing"],
    ["plugin"],
    ["sharded_trainer"],
    ["trainer", "stock"],
    ["data"],
    ["cli", "__init__"],
]
LEVELS = {name: level for level, names in enumerate(CORE + ABOVE) for name in names}
HUGGING_FACE = {"accelerate", "transformers", "datasets", "peft", "evaluate", "huggingface_hub"}


def imports_in(parts, source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = list(parts[: -node.level]) if node.level else []
            yield from ([*base, *filter(None, (node.module or "").split(".")), alias.name] for alias in node.names)


def test_imports_point_down_and_the_core_needs_no_hugging_face_library():
    for path in (ROOT / "hf_detonation").rglob("*.py"):
        parts = path.relative_to(ROOT).with_suffix("").parts
        for imported in imports_in(parts, path.read_text()):
            if imported[0] == "hf_detonation" and imported[1] != parts[1]:
                assert LEVELS[imported[1]] < LEVELS[parts[1]], f"{path} imports {imported}"
            assert imported[0] not in HUGGING_FACE or LEVELS[parts[1]] >= len(CORE), f"{path} imports {imported}"


def test_names_load_only_what_they_need():
    script = f"""
import os, sys
before = dict(os.environ)
import hf_detonation
assert "torch" not in sys.modules and os.environ == before
hf_detonation.FlexDeMo, hf_detonation.DetonationConfig
assert not {HUGGING_FACE} & set(sys.modules)
sys.modules.update(datasets=None, peft=None, evaluate=None)
hf_detonation.DetonationPlugin
import hf_detonation.data
print("done")
"""
    assert "done" in succeed([sys.executable, "-c", script])[0]


def test_the_public_names():
    assert hf_detonation.__all__ == [
        "DetonationCallback",
        "DetonationConfig",
        "DetonationPlugin",
        "DetonationSeq2SeqTrainer",
        "DetonationTrainer",
        "DetonationTrainerMixin",
        "FlexDeMo",
        "Replicator",
    ]
    assert all(getattr(hf_detonation, name).__doc__ for name in hf_detonation.__all__)
