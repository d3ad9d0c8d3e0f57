"""Which runs are compared."""

from typing import NamedTuple

ADAMW, MUON, DEFAULT, BEST = "Dense AdamW", "Dense Muon", "The default", "muon_demo"
PUBLISHED = {"method": "demo", "topk": 32, "value_bits": 32, "momentum_decay": 0.999}
METHODS = {
    ADAMW: {"peer": "adamw"},
    DEFAULT: {},
    BEST: {"method": "muon_demo"},
    MUON: {"method": "dense", "update": "muon", "rest": {"update": "adamw"}},
    "PowerSGD, rank 4": {"peer": "powersgd", "rank": 4},
    "Published DeMo": PUBLISHED,
    "demo": {"method": "demo"},
    "sparseloco": {"method": "sparseloco"},
    "sparseloco with Muon": {"method": "sparseloco", "update": "muon"},
    "diloco": {"method": "diloco"},
    "streaming_diloco": {"method": "streaming_diloco"},
    "demo, without stages": {"method": "demo", "merge_in_stages": False},
    "sparseloco with Muon, without stages": {"method": "sparseloco", "update": "muon", "merge_in_stages": False},
    "Published DeMo, topk 8": PUBLISHED | {"topk": 8},
    "DeMo, 1/32": PUBLISHED | {"topk": 128},
    "Random, 1/32": {"method": "demo", "replicator": "random"},
}
MAIN, OTHERS = list(METHODS)[:6], list(METHODS)[6:11]
MAIN_TASKS = ("pretraining", "finetuning", "lora", "vit")


class Table(NamedTuple):
    task: str
    layout: tuple[int, int]
    names: list[str]


# The batch is the same in every layout. Dense methods and PowerSGD see only its mean gradient, so they run on 2 x 1.
PARTS = {
    "tasks": [Table(task, (2, 1), MAIN) for task in MAIN_TASKS],
    "replicas": [Table("pretraining", (8, 1), ["demo, without stages", "sparseloco with Muon, without stages"])],
    "claims": [
        Table("pretraining", (2, 1), ["Published DeMo, topk 8"]),
        *(Table(task, (2, 1), ["DeMo, 1/32", "Random, 1/32"]) for task in ("t5", "vit", "pretraining")),
    ],
    "others": [Table(task, (2, 1), OTHERS) for task in MAIN_TASKS],
}
