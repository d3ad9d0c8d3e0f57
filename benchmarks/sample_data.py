"""Writes small sets of real data to runs/data, from what Python and two Debian packages hold.

    apt-get install trans-de-en dataset-fashion-mnist
    python benchmarks/sample_data.py

Python's manual and docstrings are by the Python Software Foundation (PSF licence). The German-English dictionary is
Frank Richter's Ding (GPL 2 or later). Fashion-MNIST is by Xiao, Rasul and Vollgraf of Zalando Research (MIT licence).
"""

import ast
import gzip
import itertools
import json
import random
import re
import sys
import sysconfig
import zlib
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from PIL import Image

FOLDER = Path("runs/data")
DICTIONARY = Path("/usr/share/trans/de-en")
FASHION = Path("/usr/share/datasets/fashion-mnist")
CLOTHES = ["t-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "boot"]
SUBJECTS = {"med": "medicine", "jur": "law", "comp": "computing", "cook": "cooking", "mus": "music", "bot": "botany"}


def write_rows(name, rows, train, validation):
    random.Random(0).shuffle(rows)
    assert len(rows) >= train + validation, name
    (FOLDER / name).mkdir(exist_ok=True)
    for split, part in (("validation", rows[:validation]), ("train", rows[validation : validation + train])):
        (FOLDER / name / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))


def manual():
    """Several topics share passages, and each is kept once, so that held-out text is new."""
    paragraphs = dict.fromkeys(part for name in sorted(topics) for part in topics[name].split("\n\n"))
    (FOLDER / "manual.txt").write_text("\n\n".join(paragraphs), encoding="utf-8")


def docstrings():
    """A docstring's first line answers a question about its function, and sums up the rest."""
    found = {}
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.FunctionDef) and (docstring := ast.get_docstring(node)):
                first, _, rest = docstring.partition("\n\n")
                if first.endswith(".") and "\n" not in first:
                    found[first] = f"{node.name}() in {path.stem}", " ".join(rest.split())
    chats = [
        {"messages": [{"role": "user", "content": f"What does {name} do?"}, {"role": "assistant", "content": first}]}
        for first, (name, _) in found.items()
    ]
    write_rows("questions", chats, 128, 64)
    names = [name for name, _ in found.values()]
    lines = list(found)
    pairs = [  # the rejected answer is another function's, of about the same length
        {"prompt": f"What does {names[lines.index(own)]} do?", "chosen": own, "rejected": other}
        for own, other in itertools.pairwise(sorted(lines, key=lambda line: (len(line), zlib.crc32(line.encode()))))
    ]
    write_rows("preferences", pairs, 192, 128)
    modules = [
        {"prompt": f"{name} belongs to which module?", "answer": name.partition(" in ")[2]}
        for name in dict.fromkeys(names)
    ]
    write_rows("modules", modules, 256, 128)
    rests = {rest: first for first, (_, rest) in found.items() if 60 < len(rest) < 400}
    write_rows("summaries", [{"text": rest, "summary": first} for rest, first in rests.items()], 320, 64)


def _entries():
    return (line.partition(" :: ")[::2] for line in DICTIONARY.read_text(encoding="utf-8").splitlines())


def sentences():
    """The dictionary's examples, from English to German."""
    return {
        pair[1]: pair[0]
        for german, english in _entries()
        for pair in zip(german.split(" | "), english.split(" | "), strict=False)
        if all(re.fullmatch(r"[A-ZÄÖÜ][\w ,'’-]{15,60}[.?!]", side) for side in pair)  # noqa: RUF001
    }


def terms(subjects):
    """Its English terms in some subjects, each with its subject's tag, which must not show in the term."""
    found = {}
    for german, english in _entries():
        tags = re.findall(r"\[(\w+)\.\]", german)
        if len(tags) == 1 and tags[0] in subjects:
            found[re.sub(r" ?(\[.*?\]|\{.*?\})", "", english.partition(" | ")[0])[:80]] = tags[0]
    return {term: tag for term, tag in found.items() if term}


def translated_terms(subjects):
    """The first English term of each such entry, with its first German one."""
    found = {}
    for sides in _entries():
        if set(re.findall(r"\[(\w+)\.\]", sides[0])) & set(subjects):
            german, english = (re.split(r" ?[;|\[{(/<]", side)[0] for side in sides)
            found[english] = german
    return {english: german for english, german in found.items() if english and german}


def dictionary():
    write_rows("translations", [{"de": de, "en": en} for en, de in sentences().items()], 1280, 256)
    rows = [{"text": term, "label": SUBJECTS[tag]} for term, tag in terms(SUBJECTS).items()]
    random.Random(0).shuffle(rows)
    even = [row for subject in SUBJECTS.values() for row in [row for row in rows if row["label"] == subject][:300]]
    write_rows("subjects", even, 960, 512)


def fashion_arrays(prefix):
    images, labels = (
        np.frombuffer(gzip.decompress((FASHION / f"{prefix}-{kind}-ubyte.gz").read_bytes()), np.uint8, offset=start)
        for kind, start in (("images-idx3", 16), ("labels-idx1", 8))
    )
    return images.reshape(-1, 28, 28), labels


def fashion():
    """Image folders: many images for a model from scratch, and few for a pretrained one."""
    for split, prefix, counts in (("train", "train", (4096, 160)), ("validation", "t10k", (1024, 64))):
        images, labels = fashion_arrays(prefix)
        for name, count in zip(("clothes", "few_clothes"), counts, strict=True):
            for index, image in enumerate(images[:count]):
                folder = FOLDER / name / split / CLOTHES[labels[index]]
                folder.mkdir(parents=True, exist_ok=True)
                Image.fromarray(image).save(folder / f"{index}.png")


def main():
    FOLDER.mkdir(parents=True, exist_ok=True)
    manual()
    docstrings()
    missing = []
    for write, source, package in (
        (dictionary, DICTIONARY, "trans-de-en"),
        (fashion, FASHION, "dataset-fashion-mnist"),
    ):
        write() if source.exists() else missing.append(package)
    print(f"{FOLDER} holds {', '.join(sorted(path.name for path in FOLDER.iterdir()))}.")
    if missing:
        print(f"For the other sets, run `apt-get install {' '.join(missing)}`, and then this again.", file=sys.stderr)


if __name__ == "__main__":
    main()
