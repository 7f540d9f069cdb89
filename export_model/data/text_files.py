"""Reading the user's texts from a plain text file, a CSV table or JSON Lines."""

from __future__ import annotations

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from export_model.errors import InputError
from export_model.report.notes import add_note

_LARGEST_BYTES = 1 << 26
_COLUMNS = ("text", "text_pair", "label")
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
"""For a table of one column, in which a program that uses semicolons leaves commas unquoted."""
_COLUMN_REMEDY = "Name the columns text and, if there are such, text_pair and label."


class TextRow(NamedTuple):
    line: int
    """Where it starts in its file, counting from 1."""
    text: str
    text_pair: str | None = None
    label: str | None = None


def read_rows(path: Path) -> list[TextRow]:
    """Read a file whose suffix is in `READERS`. Only blank rows are left out."""
    if not path.is_file():
        raise InputError(f"There is no file {path}.", "Check the path.")
    if path.stat().st_size > _LARGEST_BYTES:
        raise InputError(f"{path} is larger than 64 MB.", "A few hundred lines of it are enough.")
    try:
        rows = list(READERS[path.suffix.lower()](path))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.", "Check its rights.") from error
    if not rows:
        raise InputError(f"{path} is empty: it has no texts.", "Give one text on each line or row.")
    return rows


def _plain_rows(path: Path) -> Iterator[TextRow]:
    data = path.read_bytes()
    try:
        lines = io.StringIO(data.decode(json.detect_encoding(data)), newline=None)
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not Unicode text.", "Save it as UTF-8.") from error
    header = lines.getvalue().lstrip().partition("\n")[0].split("\t")
    if len(header) > 1 and "text" in map(_normalized, header):
        raise InputError(
            f"{path} is a table, and a .txt file is read as one text on each line.",
            'Save it as a .csv file in UTF-8, which a spreadsheet calls "CSV UTF-8".',
        )
    return (TextRow(number, line.strip()) for number, line in enumerate(lines, 1) if line.strip())


def _lines(path: Path) -> list[str]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            return list(file)
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path} is not UTF-8 text. It may be in UTF-16, or in a Windows code page.",
            'Save it as UTF-8, which a spreadsheet calls "CSV UTF-8".',
        ) from error


def _json_rows(path: Path) -> Iterator[TextRow]:
    keys: dict[str, None] = {}
    for number, line in enumerate(_lines(path), 1):
        if not line.strip():
            continue
        where, remedy = f"{path}, line {number},", 'Give one {"text": "..."} on each line.'
        try:
            # pandas marks a missing value with NaN.
            record = json.loads(line, parse_constant=lambda x: None if x == "NaN" else float(x))
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", error)
            raise InputError(f"{where} is not valid JSON: {reason}.", remedy) from error
        if not isinstance(record, dict):
            raise InputError(f"{where} is not a JSON object.", remedy)
        keys |= dict.fromkeys(record)
        names = _column_names(list(record), where)
        yield _row(path, number, dict(zip(names, record.values(), strict=True)))
    _note_unused(path, keys)


def _table_rows(path: Path) -> Iterator[TextRow]:
    lines = _lines(path)
    start = next((index for index, line in enumerate(lines) if not _precedes_header(line)), None)
    if start is None:
        return
    records = _records(path, lines, start, _delimiter(lines[start:]))
    first, header = next(records, (start + 1, []))
    names = _column_names(header, f"The header of {path}, on line {first},")
    needed = 1 + max(index for index, name in enumerate(names) if name in _COLUMNS)
    named = 1 + max(index for index, name in enumerate(names) if name)
    for number, cells in records:
        if len(cells) < needed or any(cells[named:]):
            how = "fewer" if len(cells) < needed else "more"
            raise InputError(
                f"{path}, line {number}, has {how} cells than the {named} that its header names.",
                "Give each column a name and a cell, and put a text in double quotes if it holds "
                "the separator or a line break.",
            )
        yield _row(path, number, dict(zip(names, cells, strict=False)))
    _note_unused(path, header)


def _precedes_header(line: str) -> bool:
    """Tell whether a line is an empty row, or Excel's hint at the separator."""
    return re.fullmatch(rf'[\s"{_DELIMITERS}]*|sep=.\s*', line) is not None


def _delimiter(lines: Sequence[str]) -> str:
    """Return the separator with which the header has a text column, or else the most columns."""

    def fit(delimiter: str) -> tuple[bool, int]:
        try:
            header = next(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
        except csv.Error:  # `_records` reports it
            return False, 0
        return "text" in map(_normalized, header), len(header)

    return max(_NO_DELIMITER + _DELIMITERS, key=fit)


def _records(
    path: Path, lines: Sequence[str], start: int, delimiter: str
) -> Iterator[tuple[int, list[str]]]:
    """Yield each row that is not blank, with the line on which it starts."""
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    number = start + 1
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield number, cells
            number = start + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {number}, has a double quote out of place, or a cell of over "
            f"{csv.field_size_limit():,} characters.",
            'Put a text with quotes in double quotes, and write each of its own twice: "a ""b""".',
        ) from error


def _normalized(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().casefold())


def _column_names(given: Sequence[str], where: str) -> list[str]:
    names = list(map(_normalized, given))
    if "text" not in names:
        shown = ", ".join(repr(name[:40]) for name in given[:8])
        raise InputError(f"{where} has no 'text', only: {shown or 'nothing'}.", _COLUMN_REMEDY)
    for name in _COLUMNS:
        if names.count(name) > 1:
            raise InputError(f"{where} has '{name}' twice.", "Rename or remove one.")
    return names


def _note_unused(path: Path, names: Iterable[str]) -> None:
    unused = [repr(name) for name in names if _normalized(name) not in ("", *_COLUMNS)]
    if unused:
        shown = ", ".join(unused[:8]) + ", ..." * (len(unused) > 8)
        add_note(f"Only text, text_pair and label are read from {path.name}, and not {shown}.")


def _row(path: Path, line: int, record: Mapping[str, object]) -> TextRow:
    text, pair, label = (record.get(name) for name in _COLUMNS)
    where = f"{path}, line {line},"
    if isinstance(label, int | float):
        label = json.dumps(label)
    text, pair, label = (
        _string(*x, where) for x in zip((text, pair, label), _COLUMNS, strict=True)
    )
    if text is None:
        raise InputError(f"{where} has no text.", "Fill it in, or remove that row.")
    return TextRow(line, text, pair, label and label.strip())


def _string(value: object, column: str, where: str) -> str | None:
    """Return a cell's text, or None if it is blank."""
    if value is None:
        return None
    if not isinstance(value, str):
        raise InputError(f"{where} has a {column} that is not a string.", "Give one string.")
    if re.search("[\ud800-\udfff]", value):
        raise InputError(f"{where} has half of a surrogate pair in its {column}.", "Remove it.")
    return value if value.strip() else None


READERS: dict[str, Callable[[Path], Iterator[TextRow]]] = {
    ".txt": _plain_rows,
    ".csv": _table_rows,
    ".tsv": _table_rows,
    ".jsonl": _json_rows,
    ".ndjson": _json_rows,
}
