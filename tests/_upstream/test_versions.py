"""The warning outside the tested versions."""

import re
import sys
import tomllib
import warnings

import pytest
from packaging.requirements import Requirement
from processes import ROOT, run

from hf_detonation import DetonationPlugin
from hf_detonation._upstream import versions


def build_plugins(library, version):
    module = sys.modules[library]
    before, module.__version__ = module.__version__, version
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        DetonationPlugin(), DetonationPlugin()
    module.__version__ = before
    return [str(each.message) for each in caught if f"is tested with {library}" in str(each.message)]


@pytest.mark.parametrize(("library", "version"), [("transformers", "6.0.0.dev0"), ("accelerate", "1.2.0")])
def test_another_version_gets_one_warning_with_the_range(library, version):
    ((message,),) = run(build_plugins, library, version)
    assert all(word in message for word in (library, version, *versions.TESTED[library], "pip install"))


def test_any_patch_release_or_build_of_a_tested_version_gets_none():
    assert run(build_plugins, "torch", f"{versions.TESTED['torch'][1]}.9+cu130") == [[]]


def test_the_newest_tested_versions_are_the_pinned_ones_and_pip_accepts_the_oldest():
    pinned = dict(re.findall(r"^(\S+)==(\d+\.\d+)", (ROOT / "constraints.txt").read_text(), re.MULTILINE))
    assert {name: newest for name, (_, newest) in versions.TESTED.items()}.items() <= pinned.items()
    for wanted in map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]):
        assert wanted.name not in versions.TESTED or versions.TESTED[wanted.name][0] in wanted.specifier
