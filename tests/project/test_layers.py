"""Imports point one way, the tests mirror the package, and the public surface is what the docs promise."""

import ast
import os
import sys
from graphlib import TopologicalSorter

import pytest
from processes import ROOT, succeed

import hf_detonation

# A folder imports only from those before it. The core imports no Hugging Face library.
CORE = ["config", "distributed", "compression", "replicators", "optimizer", "checkpoint", "elastic"]
FOLDERS = [*CORE, "_upstream", "fsdp", "fitting", "plugin", "trainer", "takeover", "data", "cli"]
HUGGING_FACE = {"accelerate", "transformers", "datasets", "peft", "evaluate", "huggingface_hub", "trl"}
PACKAGE = ROOT / "hf_detonation"
MODULES = {path.relative_to(ROOT).with_suffix("").parts: path for path in PACKAGE.rglob("*.py")}


def imports_in(parts):
    """Those inside functions too."""
    for node in ast.walk(ast.parse(MODULES[parts].read_text())):
        if isinstance(node, ast.Import):
            yield from (tuple(alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = parts[: -node.level] if node.level else ()
            yield from ((*base, *filter(None, (node.module or "").split(".")), alias.name) for alias in node.names)
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("import_module", "__import__"):
            name = getattr(node.args[0], "value", None)
            assert parts[1:] == ("__init__",) or (isinstance(name, str) and name[0] != "."), f"{parts} hides an import"
            yield tuple(str(name).split("."))


def module_of(imported):
    options = (imported, (*imported, "__init__"), imported[:-1], (*imported[:-1], "__init__"))
    return next(each for each in options if each in MODULES)


def test_imports_point_one_way_and_the_core_needs_no_hugging_face_library():
    assert {parts[1] for parts in MODULES} == {*FOLDERS, "__init__", "__main__"}
    for parts in (parts for parts in MODULES if parts[1] in FOLDERS):
        for imported in imports_in(parts):
            if imported[0] == "hf_detonation":
                assert imported[1] in FOLDERS[: FOLDERS.index(parts[1]) + 1], f"{parts} imports {imported}"
            assert imported[0] not in HUGGING_FACE or parts[1] not in CORE, f"{parts} imports {imported}"


def test_no_modules_import_each_other_in_a_circle():
    needs = {own: {module_of(each) for each in imports_in(own) if each[0] == "hf_detonation"} for own in MODULES}
    assert set(TopologicalSorter(needs).static_order()) == set(MODULES)


def test_the_protocol_reads_no_clock_and_does_no_input_or_output():
    """So a simulation can drive it. From the rest of the package it takes only a few names that do neither."""
    libraries = {"collections", "concurrent", "dataclasses", "functools", "itertools", "numpy", "secrets", "typing"}
    names = {"NoAnswer", "IDENTITY", "text_checksum", "describe_event", "describe_run", "LossCurve"}
    pure = [parts for parts in MODULES if "protocol" in parts or parts[-2:] == ("coordinator", "coordinator")]
    assert len(pure) > 5
    for parts in pure:
        for imported in imports_in(parts):
            is_own = imported[0] == "hf_detonation" and (module_of(imported) in pure or imported[-1] in names)
            assert is_own or imported[0] in libraries or imported == ("threading",), f"{parts} imports {imported}"
        calls = (node for node in ast.walk(ast.parse(MODULES[parts].read_text())) if isinstance(node, ast.Call))
        for called in (ast.unparse(each.func) for each in calls):
            assert called.rpartition(".")[2] not in ("open", "print", "Thread", "Timer", "wait", "wait_for"), parts


@pytest.mark.quick
def test_nothing_reaches_into_the_optimizers_private_fields():
    source = PACKAGE / "optimizer" / "flexdemo.py"
    own = {each.attr for each in ast.walk(ast.parse(source.read_text())) if isinstance(each, ast.Attribute)}
    assert "_engine" in own
    for path in {*MODULES.values(), *ROOT.glob("benchmarks/**/*.py"), *ROOT.glob("recipes/**/*.py")} - {source}:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute) and node.attr[0] == "_" and not node.attr.endswith("__"):
                holder = ast.unparse(node.value)
                is_optimizer = holder.endswith(("optimizer", "flexdemo")) and "_upstream" not in path.parts
                assert holder == "self" or not (node.attr in own or is_optimizer), f"{path}:{node.lineno}"


def test_the_tests_mirror_the_folders():
    assert [folder for folder in FOLDERS if not any((ROOT / "tests" / folder).glob("test_*.py"))] == []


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


def test_launch_loads_no_torch_where_the_environment_hides_the_gpus():
    script = """
import sys
import hf_detonation.elastic.fetching.file_server, hf_detonation.elastic.launching.applicant
from hf_detonation.cli.launch import count_processes
from hf_detonation.distributed.gpu_driver import check_gpu_is_usable
check_gpu_is_usable()
print(count_processes(None), count_processes(3), "torch" in sys.modules)
"""
    assert succeed([sys.executable, "-c", script], env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}) == ["1 3 False\n"]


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
