"""The tasks' data, as tensors: rows to train on, rows for the search, and test rows that no choice depends on.

    apt-get install python3-doc trans-de-en dataset-fashion-mnist

`sample_data.py` credits the sources.
"""

import random
from pathlib import Path

import sample_data
import torch
from transformers import AutoTokenizer

ENCODER = "google/bert_uncased_L-2_H-128_A-2"
SUBJECTS = ("med", "chem", "geogr", "zool", "bot", "comp", "fin", "electr", "jur", "min", "cook", "mus")
TEXT_LENGTH, TERM_LENGTH, SENTENCE_LENGTH = 64, 12, 40


def _split(columns, held_out):
    order = torch.randperm(len(next(iter(columns.values()))), generator=torch.Generator().manual_seed(0))
    parts = {"search": order[:held_out], "test": order[held_out : 2 * held_out], "train": order[2 * held_out :]}
    return {split: {name: column[rows] for name, column in columns.items()} for split, rows in parts.items()}


def manual():
    """Python's manual, a token per byte. Each page goes to one split."""
    sources = max(Path("/usr/share/doc").glob("python3.*[0-9]/html/_sources"), default=None)
    if sources is None:
        raise FileNotFoundError("/usr/share/doc/python3.*/html")
    pages = sorted(sources.rglob("*.txt"))
    random.Random(0).shuffle(pages)
    splits = {}
    for split, own, most in (("search", pages[:40], 384), ("test", pages[40:80], 384), ("train", pages[80:], None)):
        text = b" ".join(word for page in own for word in page.read_bytes().split())
        rows = torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(0, TEXT_LENGTH, TEXT_LENGTH)
        rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[:most]]
        splits[split] = {"input_ids": rows, "labels": rows}
    return splits


def terms():
    """A dictionary's English terms, each with its subject."""
    found = list(sample_data.terms(SUBJECTS).items())
    random.Random(0).shuffle(found)
    even = [row for subject in SUBJECTS for row in [row for row in found if row[1] == subject][:1500]]
    options = {"padding": "max_length", "truncation": True, "max_length": TERM_LENGTH, "return_token_type_ids": False}
    tokens = AutoTokenizer.from_pretrained(ENCODER)([term for term, _ in even], return_tensors="pt", **options)
    return _split({**tokens, "labels": torch.tensor([SUBJECTS.index(subject) for _, subject in even])}, 2048)


def clothes():
    images, labels = sample_data.fashion_arrays("train")
    return _split({"pixel_values": torch.tensor(images)[:, None], "labels": torch.tensor(labels)}, 2048)


def sentences():
    """A dictionary's short examples from English to German, a token per byte, with 0 for padding and 1 for the end."""

    def tokens(texts, padding):
        return torch.tensor([[*text, 1] + [padding] * (SENTENCE_LENGTH - len(text) - 1) for text in texts])

    pairs = [(english.encode(), german.encode()) for english, german in sample_data.sentences().items()]
    english, german = zip(*(pair for pair in pairs if max(map(len, pair)) < SENTENCE_LENGTH), strict=True)
    inputs = tokens(english, 0)
    return _split({"input_ids": inputs, "attention_mask": (inputs > 0).long(), "labels": tokens(german, -100)}, 256)
