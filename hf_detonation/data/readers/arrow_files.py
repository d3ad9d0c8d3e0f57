"""The formats that pyarrow reads: Arrow, as a stream or as a file, and Parquet."""

from typing import Any, NoReturn

from pyarrow import ArrowException, ipc, parquet

from .base import File, Records
from .columns import Columns, find
from .decoding import open_bytes

_ROWS = 256  # that are turned into Python's objects at a time


class Arrow(File):
    fills_nulls = True

    def _open(self, file: Any) -> tuple[Any, Any]:
        """The schema, and a function from the names of columns to batches of them."""
        if file.peek(6).startswith(b"ARROW1"):
            reader = ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            reader = batches = ipc.open_stream(file)
        return reader.schema, lambda names: (
            batch.select(names).slice(start, _ROWS) for batch in batches for start in range(0, len(batch), _ROWS)
        )

    def _refuse(self, error: Exception, rows: int = 0) -> NoReturn:
        raise ValueError(
            f"{self.name} cannot be read as {type(self).__name__}{f' after row {rows}' * bool(rows)}: {error}. "
            "Check that it is whole, or save it again."
        ) from error

    def classes(self, name: str) -> list[str] | None:
        import datasets

        try:
            with open_bytes(self.path) as file:
                schema, _ = self._open(file)
        except ArrowException as error:
            self._refuse(error)
        if b"huggingface" not in (schema.metadata or {}):
            return None
        return getattr(find(datasets.Features.from_arrow_schema(schema), name), "names", None)

    def records(self, columns: Columns) -> Records:
        number = 0
        try:
            with open_bytes(self.path) as file:
                schema, batches = self._open(file)
                for batch in batches(self._holding(schema.names, columns)):
                    for record in batch.to_pylist():
                        number += 1
                        yield f"{self.name}, row {number}", record
        except (ArrowException, UnicodeError) as error:
            self._refuse(error, number)


class Parquet(Arrow):
    def _open(self, file: Any) -> tuple[Any, Any]:
        table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        return table.schema_arrow, lambda names: table.iter_batches(_ROWS, columns=names, use_threads=False)
