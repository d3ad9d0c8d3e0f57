"""Executes each notebook as it is committed, and checks what its text claims against what its cells computed."""

import json
import re
from types import SimpleNamespace

import nbformat
import pytest
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbclient import NotebookClient
from processes import ROOT

FOLDER = ROOT / "notebooks"
PLOTS = {"1_how_demo_works": 5, "2_from_trainer_to_flexdemo": 1, "3_choosing_a_method": 2, "4_an_open_run": 1}


def read(name):
    return nbformat.read(FOLDER / f"{name}.ipynb", as_version=4)


def assert_reads_well(notebook, name):
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    plots = [output for output in outputs if "image/png" in output.get("data", {})]
    printed = [output for output in outputs if output.get("name") == "stdout"]
    assert len(plots) == PLOTS[name]
    assert [output for output in outputs if output not in plots + printed] == [], "warnings, errors or stray values"
    assert not re.search(r"/\w+/|\r|\x1b", "".join(output.text for output in printed)), "a path or a progress bar"


def execute(name, *variables, **expressions):
    """The values that the notebook ends with."""
    notebook, files = read(name), sorted(FOLDER.iterdir())
    wanted = ", ".join(f"{key}={code}" for key, code in ({each: each for each in variables} | expressions).items())
    notebook.cells.append(nbformat.v4.new_code_cell(f"import json; print(json.dumps(dict({wanted})))"))
    # With no folders to search, the kernel is this interpreter, whatever kernels the user has installed.
    manager = AsyncKernelManager(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
    client = NotebookClient(notebook, manager, timeout=240, resources={"metadata": {"path": str(FOLDER)}})
    client.execute(cleanup_kc=True)
    values = json.loads("".join(output.text for output in notebook.cells.pop().outputs))
    assert_reads_well(notebook, name)
    assert sorted(FOLDER.iterdir()) == files
    return SimpleNamespace(**values)


def test_every_notebook_is_saved_with_clean_outputs_and_working_links():
    assert sorted(path.stem for path in FOLDER.glob("*.ipynb")) == sorted(PLOTS)
    for name in PLOTS:
        notebook = read(name)
        assert_reads_well(notebook, name)
        counts = [cell.execution_count for cell in notebook.cells if cell.cell_type == "code"]
        assert counts == list(range(1, len(counts) + 1)), "not run from the top"
        text = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "markdown")
        for link in re.findall(r"\]\((?!https:)([^)#]+)", text):
            assert (FOLDER / link).exists(), link


def test_how_demo_works():
    ran = execute(
        "1_how_demo_works",
        *("kept", "moved", "downhill", "losses", "agreement"),
        missing="[shares[-1].item() for shares in missing.values()]",
        share_sent="(sent != 0).double().mean().item()",
    )
    dct, plain, random = "DCT and top-k", "Top-k, no DCT", "Random"
    assert 0 < ran.share_sent < 0.01
    assert min(sum(ran.kept[dct]), sum(ran.kept[plain])) > 5 * sum(ran.kept[random])
    ahead = [without > with_dct for without, with_dct in zip(ran.kept[plain], ran.kept[dct], strict=True)]
    assert sum(ahead) > len(ahead) / 2

    with_momentum, without_momentum = ran.missing
    assert with_momentum < without_momentum / 2

    assert ran.moved[dct] == 1 and 0.5 < ran.downhill[dct] < 0.65
    for label in (plain, random):
        assert ran.moved[label] == ran.share_sent and ran.downhill[label] == 1
        assert all(ran.losses[dct][rate] < ran.losses[label][rate] - 0.3 for rate in (0, 1))
        assert max(ran.losses[dct]) - min(ran.losses[dct]) < max(ran.losses[label]) - min(ran.losses[label])
        assert min(ran.losses[label]) < min(ran.losses[dct]) + 0.3

    # The notebook works in float64, so a few of the 32,768 signs may round the other way.
    assert len(ran.agreement) == 5 and min(ran.agreement) > 0.9999


def test_from_trainer_to_flexdemo():
    ran = execute(
        "2_from_trainer_to_flexdemo",
        *("runs", "final", "sent", "loaded_loss"),
        parameters="new_model().num_parameters()",
        untrained="fingerprint(new_model())",
        saved="fingerprint(loaded)",
        imported="'hf_detonation' in sys.modules",
    )
    for name, reports in ran.runs.items():
        (weights,) = {report["weights"] for report in reports}
        assert len(reports) == 4 and weights != ran.untrained
        assert {report["held"] for report in reports} == {ran.parameters // (1 if name == "Plain Trainer" else 2)}
        assert ran.final[name] < 0.6 * reports[0]["losses"][0][1]
    # Clipping within each node is the one difference between these two.
    assert ran.final["Dense"] == pytest.approx(ran.final["Plain Trainer"], rel=0.03)
    assert ran.sent["Dense"] == pytest.approx(4 * ran.parameters, rel=1e-3)  # a payload has a short trailer
    assert 0 < ran.sent["FlexDeMo"] < ran.sent["Dense"] / 20

    assert not ran.imported and ran.saved == ran.runs["FlexDeMo"][0]["weights"]
    assert ran.loaded_loss == pytest.approx(ran.final["FlexDeMo"], abs=1e-4)  # summed in another order


def test_choosing_a_method():
    ran = execute(
        "3_choosing_a_method",
        *("measured", "other", "alone", "untrained", "toy_parameters", "third_node"),
        seconds="{name: step_seconds(name, 1e9, 4, 2.0, 200) for name in METHODS}",
        on_a_fast_link="{name: step_seconds(name, 1e9, 4, 2.0, 2000) for name in METHODS}",
    )
    assert ran.measured == ran.other and len({result["checksum"] for result in ran.measured.values()}) == 5
    assert all(result["loss"] < 0.6 * ran.untrained for result in ran.measured.values())
    assert ran.measured["dense"]["loss"] < ran.alone

    # docs/methods.md gives these for full blocks; the toy's vectors, marks and payloads' trailers add a little.
    documented = {"dense": 4, "adaptive_demo": 0.030, "diloco": 0.133, "streaming_diloco": 0.017, "sparseloco": 0.0024}
    sent = {name: result["bytes_per_step"] / ran.toy_parameters for name, result in ran.measured.items()}
    assert sent == pytest.approx(documented, rel=0.1)
    assert ran.third_node == pytest.approx({name: 4 / 3 if name in ("dense", "diloco") else 2 for name in sent}, 1e-3)

    # By hand: at 200 Mbit/s, a byte for each of 1e9 parameters takes 40 s. Four fragments hide 2 s each in 30 steps.
    waits = {"dense": 240, "diloco": 1.5 * 40 * sent["diloco"]}
    # In stages a node sends three quarters of its payload, and three times its quarter of the merged one.
    waits |= {name: 0.75 * 2.75 * 40 * sent[name] for name in ("adaptive_demo", "sparseloco")}
    waits["streaming_diloco"] = 0.75 * 2 * 40 * sent["streaming_diloco"] - 4 * 2 / 30
    assert ran.seconds == pytest.approx({name: 2 + wait for name, wait in waits.items()}, rel=1e-3)
    assert [name for name, seconds in ran.on_a_fast_link.items() if seconds <= 2] == ["streaming_diloco"]


def test_an_open_run():
    ran = execute("4_an_open_run", "refusal", "status", "losses", "shares", "identical")
    assert "another key" in ran.refusal and "Finished: step 30 of 30" in ran.status
    assert ran.identical and ran.losses[-1] < 0.7 * ran.losses[0]
    assert ran.shares["slow"][0] == 0.5 > max(ran.shares["slow"][-5:])
