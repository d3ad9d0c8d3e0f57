"""What the tests of users' data share."""

import csv
import io
import json
from pathlib import Path

import datasets
import pytest

from hf_detonation.data import Column, DataArguments, load_rows

TEXT = {"text": Column("text", "--text_column")}
LABELLED = TEXT | {"label": Column("label", "--label_column", "label")}
DOCUMENT = {"text": Column("text", "--text_column", "document")}
IMAGES = {"image": Column("image", "--image_column", "image"), "label": LABELLED["label"]}


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / ".cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)


def save(name, content):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return str(name)


def table(rows, **options):
    csv.writer(text := io.StringIO(), **({"lineterminator": "\n"} | options)).writerows(rows)
    return text.getvalue()


def json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def load(name, columns=LABELLED, seed=0, **options):
    return load_rows(DataArguments(dataset_name=str(name), **options), columns, seed=seed)


def values(rows):
    """Tuples, with labels by name."""
    names = getattr(rows.features.get("label"), "names", None)
    return [tuple(names[cell] if key == "label" else cell for key, cell in row.items()) for row in rows]


def read(name, columns=LABELLED, **options):
    """All rows of a file, none held out."""
    return values(load(name, columns, validation_file=str(name), **options)[0])


def labelled(name, labels):
    return save(name, table([("text", "label"), *((f"row {index}", label) for index, label in enumerate(labels))]))


def with_classes(labels, names):
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=names))
    return datasets.Dataset.from_dict(
        {"text": [f"row {index}" for index in range(len(labels))], "label": labels}, features
    )


def card(folder, file, more=""):
    save(f"{folder}/README.md", f"---\nconfigs:\n- config_name: default\n  data_files: {file}\n{more}---\n")
