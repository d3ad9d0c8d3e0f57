"""Plain text: a row for each line, or one continuous text."""

import re
from collections.abc import Iterator

from .base import File, Records
from .columns import Column, Columns, MissingColumn, needed, same
from .decoding import lines_of

# Up to 200 characters, ending before a space if there is one.
_PIECE = re.compile(r".{1,200}\Z|.{1,200}(?= )|.{200}", re.DOTALL)
_JSON_START = re.compile(r'[\[{]\s*$|\[?\s*\{\s*"[^"]*"\s*:')


class Lines(File):
    def records(self, columns: Columns) -> Records:
        name = self._only(columns).name
        for number, line in enumerate(self._lines(name), 1):
            yield f"{self.name}, line {number}", {name: line.removesuffix("\n")} if line.strip() else "blank"

    def _lines(self, name: str) -> Iterator[str]:
        """A model would learn the syntax of records whose file has another ending, and nothing would tell."""
        for number, line in enumerate(lines_of(self.path, self.arguments.encoding), 1):
            if number == 1 and _starts_records(line[:10_000], name):
                raise ValueError(
                    f"{self.name} is named as plain text, but line 1 starts as JSON or a table does. End its name "
                    "with .jsonl, .csv or .tsv; or if it is to be read as plain text, start it with a blank line."
                )
            yield line

    def _only(self, columns: Columns) -> Column:
        column, *others = needed(columns)
        if others or column.kind not in ("text", "document"):
            wanted = " and ".join(repr(each.name) for each in needed(columns))
            raise MissingColumn(
                f"{self.name} is read as plain text, which has no columns, but the recipe needs {wanted}. "
                "If it is a table or JSON, end its name with .csv, .tsv or .jsonl."
            )
        return column


def _starts_records(line: str, column: str) -> bool:
    cells = re.split(r"\t|[,;](?! )", line)  # in a sentence, a space follows
    is_header = len(cells) > 1 and any(same(cell.strip('"\n'), column) for cell in cells)
    return is_header or bool(_JSON_START.match(line))


class Prose(Lines):
    """Long lines come in pieces and blank ones join the last piece, so a share of the rows is a share of the text."""

    continuous = True

    def records(self, columns: Columns) -> Records:
        name, last, blank = self._only(columns).name, "", ""
        for line in self._lines(name):
            if line.isspace() and len(blank) < 100_000:
                blank += line
                continue
            pieces = _PIECE.findall(line)
            if last:
                yield self.name, {name: last + blank}
            elif pieces:
                pieces[0] = blank + pieces[0]
            *whole, last = pieces or [""]
            yield from ((self.name, {name: piece}) for piece in whole)
            blank = ""
        if last:  # blank lines at the end are left out
            yield self.name, {name: last}
