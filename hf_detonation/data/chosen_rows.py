"""The chosen rows of a source, as a `datasets.Dataset` on disk or as a stream with one shard per process."""

import random
import warnings
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, count, islice
from typing import Any

from .._upstream.datasets_internals import MADE_FOR_PROCESSES
from .first_pass import FirstPass, digest
from .holdout import Choice
from .readers.base import Skipped, Source
from .readers.columns import Columns

BUFFER_ROWS = 10_000
_BUFFER_CHARACTERS = 100_000_000
_PASSAGE_CHARACTERS = 16_000
_OPEN_READERS = 4
Rows = Iterator[dict[str, Any]]


@dataclass
class ChosenRows:
    source: Source
    columns: Columns
    found: FirstPass
    choice: Choice
    classes: dict[str, list[str]]

    def dataset(self) -> Any:
        import datasets

        try:
            # `datasets` locks the fingerprint's folder, so one process of a machine writes and the others wait.
            return datasets.Dataset.from_generator(
                self._counted_rows,
                self._features(),
                fingerprint=digest(self.found.identity, self.choice, self.classes),
                writer_batch_size=min(1000, self.buffer_rows // 10 + 1),
            )
        except datasets.exceptions.DatasetGenerationError as error:
            raise ValueError(
                f"{self.source.name} cannot be copied to the cache of `datasets`: {error.__cause__}"
            ) from error

    def stream(self, processes: int, seed: int) -> Any:
        """Its description has each process read one shard. Otherwise all would tokenise every row."""
        import datasets

        if self._ends_with_first_pass and self.choice.count < processes:
            raise ValueError(
                f"{self.source.name} has {self.choice.count} row(s) to train on, fewer than the {processes} processes. "
                "Use more data, or leave out --streaming."
            )
        shards = {"shards": list(range(processes)), "processes": processes, "seed": seed}
        rows = datasets.IterableDataset.from_generator(self._shard_rows, self._features(), shards)
        rows.info.description = MADE_FOR_PROCESSES
        return rows.shuffle(seed, buffer_size=self.buffer_rows, max_buffer_input_shards=1)

    @property
    def buffer_rows(self) -> int:
        size = _PASSAGE_CHARACTERS if self.source.readers[0].continuous else self.found.characters // self.found.rows
        return max(10, min(BUFFER_ROWS, _BUFFER_CHARACTERS // (size + 1)))

    @property
    def _ends_with_first_pass(self) -> bool:
        return self.found.whole or self.choice.kept is not None

    @cached_property
    def _starts(self) -> list[int]:
        return list(accumulate(self.found.counts, initial=0))

    def _features(self) -> Any:
        import datasets

        text = datasets.Value("string")
        kinds = {"image": datasets.Image(mode="RGB"), "messages": datasets.List(datasets.Json())}
        features = {key: kinds.get(column.kind, text) for key, column in self.columns.items() if not column.part_of}
        features |= {key: datasets.ClassLabel(names=names) for key, names in self.classes.items()}
        if any(column.kind == "document" for column in self.columns.values()):
            features["continues"] = datasets.Value("bool")
        return datasets.Features(features)

    def _counted_rows(self) -> Rows:
        for index in range(len(self.found.counts)):
            yield from self._reader_rows(index, _PASSAGE_CHARACTERS, read_on=False)

    def _shard_rows(self, shards: list[int], processes: int, seed: int) -> Rows:
        ends = self._ends_with_first_pass
        indices = list(range(len(self.found.counts if ends else self.source.readers)))
        random.Random(seed).shuffle(indices)
        # The shortest stream ends the epoch, so whole readers are dealt out only where that comes out about even.
        by_reader = not ends and (len(indices) % processes == 0 or len(indices) >= 8 * processes)
        characters = self.found.characters * self.choice.count // self.found.rows
        passage = min(_PASSAGE_CHARACTERS, characters // (8 * processes))
        for shard in shards:
            own = indices[shard::processes] if by_reader else indices
            rows = _in_turn(self._reader_rows(index, passage, read_on=not ends) for index in own)
            yield from rows if by_reader else _dealt(rows, shard, processes)

    def _reader_rows(self, index: int, passage: int, read_on: bool) -> Rows:
        reader, counts, skipped = self.source.readers[index], self.found.counts, Skipped()
        numbers = {key: {name: number for number, name in enumerate(names)} for key, names in self.classes.items()}
        rows = islice(reader.rows(self.columns, skipped, self.source.missing), None if read_on else counts[index])
        # Past the first pass, positions only need to lie beyond it.
        chosen = (
            row
            for position, (_, row) in zip(count(self._starts[min(index, len(counts))]), rows)
            if position in self.choice
        )
        document = next((key for key, column in self.columns.items() if column.kind == "document"), None)
        if document is None:
            yield from (row | {key: numbers[key][row[key]] for key in numbers} for row in chosen)
        elif reader.continuous:
            yield from _passages((row[document] for row in chosen), document, passage)
        else:
            yield from (row | {"continues": False} for row in chosen)
        if read_on and (report := skipped.report(reader.name)):
            warnings.warn(report, stacklevel=2)


def _passages(lines: Iterator[str], key: str, characters: int) -> Rows:
    held: list[str] = []
    size = 0
    for line in lines:
        if held and size >= characters:
            yield {key: "".join(held), "continues": True}
            held, size = [], 0
        held.append(line)
        size += len(line)
    if held:
        yield {key: "".join(held), "continues": False}


def _in_turn(readers: Iterator[Rows]) -> Rows:
    """Mixes a few readers at a time, since each may hold one topic or class."""
    reading = deque(islice(readers, _OPEN_READERS))
    while reading:
        if (row := next(reading[0], None)) is None:
            reading.popleft()
            reading.extend(islice(readers, 1))
        else:
            yield row
            reading.rotate(-1)


def _dealt(rows: Rows, shard: int, processes: int) -> Rows:
    """One of every `processes` rows, at a place that varies, or labels that alternate would go to one process each."""
    turns = random.Random(0)
    while hand := list(islice(rows, processes)):
        place = (shard + turns.randrange(processes)) % processes
        yield from hand[place : place + 1]
