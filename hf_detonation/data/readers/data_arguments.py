"""The arguments that say where a recipe's rows come from."""

import io
from dataclasses import dataclass, field
from typing import Any

from ...config.validation import check_whole


def _option(default: Any, meaning: str, kw_only: bool = False) -> Any:
    return field(default=default, metadata={"help": meaning}, kw_only=kw_only)


@dataclass
class DataArguments:
    """Where the rows are, and how to read them. A recipe's subclass adds the names of its columns."""

    dataset_name: str | None = _option(None, "A data set on the Hub, or a folder: of files, of images, or saved.")
    dataset_config_name: str | None = _option(None, "The data set's configuration.")
    train_split: str = _option("train", "The data set's split to train on.")
    validation_split: str | None = _option(None, "Its split to evaluate on. By default validation, valid, val or dev.")
    train_file: str | None = _option(None, "Instead: text, JSON, CSV, TSV, Parquet or Arrow; also compressed, or *.")
    validation_file: str | None = _option(None, "Held-out rows, in any of those forms.")
    encoding: str = _option("utf-8-sig", "The encoding of text, JSON, CSV and TSV files.")
    delimiter: str | None = _option(
        None, "What separates a table's cells: a character, or `tab`. By default its header's."
    )
    quoted_cells: bool | None = _option(None, "Whether quotation marks enclose cells, as is usual, or are plain text.")
    validation_fraction: float = _option(0.05, "The share that is held out, if there is no validation set.")
    streaming: bool = _option(False, "Read the training rows as they are needed, and keep no copy of them.")
    max_train_samples: int | None = _option(None, "Train on at most this many rows.")
    max_eval_samples: int | None = _option(None, "Evaluate on at most this many rows.")
    missing_labels: list[str] | None = _option(
        None, "The labels of rows to skip, or `none`. By default -1, NA and the like among numbers.", kw_only=True
    )

    def __post_init__(self) -> None:
        if (self.dataset_name is None) == (self.train_file is None):
            raise ValueError("Give either --dataset_name or --train_file.")
        if self.train_file is not None and (
            self.dataset_config_name or self.validation_split or self.train_split != "train"
        ):
            raise ValueError("--dataset_config_name, --train_split and --validation_split need --dataset_name.")
        if self.validation_file is not None and self.validation_split is not None:
            raise ValueError("Give --validation_file or --validation_split, not both.")
        if not 0 < self.validation_fraction < 1:
            raise ValueError(f"validation_fraction={self.validation_fraction} is not allowed; choose between 0 and 1.")
        for name in ("max_train_samples", "max_eval_samples"):
            if getattr(self, name) is not None:
                check_whole(name, getattr(self, name), 1)
        if self.delimiter in ("tab", r"\t"):
            self.delimiter = "\t"
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\r\n'):
            raise ValueError(f"delimiter={self.delimiter!r} is not allowed; choose one character, such as ';', or tab.")
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding)
        except LookupError:
            raise ValueError(
                f"encoding={self.encoding!r} is not known; choose one of Python's, such as utf-8, utf-16 or cp1252."
            ) from None
