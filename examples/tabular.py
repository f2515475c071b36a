"""Reading CSV and Parquet files as people save them. No record is lost, and errors name the line.

Arrow parses. This adds what it lacks: finding the header, and the line that each record starts on.
"""

from __future__ import annotations

import codecs
import gzip
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv, parquet

if TYPE_CHECKING:
    import pandas as pd

DELIMITERS = ",;\t|"
ARCHIVES = (".bz2", ".xz", ".zip", ".zst", ".tar", ".tar.gz")
NUMBER = re.compile(r'[\s"]*-?\d+([.,]\d+)?[\s"]*')


def read(
    path: str | Path,
    columns: Mapping[str, Collection[str]],
    optional: Collection[str] = (),
    layout: Sequence[str] = (),
) -> pd.DataFrame:
    """The wanted columns of a file as stripped text, indexed by line, or by row for Parquet.

    Args:
        columns: The name of each, and its other names in a header. Case and punctuation are free.
        optional: Those that the file may lack.
        layout: The names of all the fields in a file with no header, if there may be such files.

    Raises:
        MissingColumnsError: No header names all that are needed.
    """
    import pandas as pd

    known = {_key(alias): name for name, aliases in columns.items() for alias in (name, *aliases)}
    needed = [name for name in columns if name not in optional]
    if is_parquet(path):
        return _read_parquet(path, known, needed)

    lines = read_text(path, "backslashreplace").split("\n")  # ids only have to stay distinct
    start, delimiter, header = _find_header(path, lines, known, needed, layout)
    # Only optional columns may be left off the end of a record.
    least = max(header.index(name) for name in needed) + 1
    frames = []
    for numbers, table in records(path, lines[start:], delimiter, len(header), start + 1):
        frame = pd.DataFrame(
            {i: pc.utf8_trim_whitespace(c).to_pandas() for i, c in enumerate(table)}
        )
        frame = frame.set_axis(pd.Index(numbers, name="line"))
        frame = frame[(frame != "").any(axis=1)]
        width, extra = table.num_columns, (frame.iloc[:, len(header) :] != "").any(axis=1)
        if extra.any():
            line = extra.idxmax()
            raise ValueError(f"{path}, line {line}: {width} fields for {len(header)} columns.")
        if width < least and len(frame):
            raise ValueError(f"{path}, line {frame.index[0]}: {width} fields, not {len(header)}.")
        frames.append(frame.reindex(columns=range(len(header)), fill_value="").astype("string"))
    frame = pd.concat(frames).sort_index().set_axis(header, axis=1)
    return frame[[name for name in columns if name in header]]


def is_parquet(path: str | Path) -> bool:
    return Path(path).suffix.lower() in (".parquet", ".pq")


class MissingColumnsError(ValueError):
    def __init__(self, path: str | Path, names: Sequence[str]) -> None:
        super().__init__(f"{path}: the header must name each of {', '.join(names)} once.")


def check(path: str | Path, text: pd.Series, bad: pd.Series, message: str) -> None:
    """Raise for the first record where `bad` holds. `{}` in `message` stands for its `text`."""
    if bad.any():
        at = bad.idxmax()
        found = text[bad].iloc[0]  # a line may hold several records
        raise ValueError(f"{path}, {text.index.name} {at}: {message.format(repr(found))}.")


def ids(text: pd.Series) -> pd.Series:
    """Missing where it is empty. A spreadsheet may write the id 12 as 12.0."""
    return text.str.replace(r"^(\d+)\.0$", r"\1", regex=True).mask(text == "")


def numbers(text: pd.Series) -> pd.Series:
    """Missing where it is not a finite number. 3,5 is 3.5, but 1,500 is ambiguous."""
    import pandas as pd

    pointed = text.str.replace(r",(\d\d?)$", r".\1", regex=True).astype(object)
    values = pd.to_numeric(pointed, errors="coerce")
    return values.where(np.isfinite(values))


def times(text: pd.Series) -> pd.Series:
    """Numbers, or else dates like 2024-01-31. Missing where it is not what most of them are."""
    import pandas as pd

    values = numbers(text)
    if values.notna().mean() >= 0.5:
        return values
    return pd.to_datetime(text.where(values.isna()), format="ISO8601", utc=True, errors="coerce")


def read_text(path: str | Path, errors: str = "strict") -> str:
    """A UTF-8 or UTF-16 file, which may be compressed, with a line feed between its lines."""
    try:
        if str(path).lower().endswith(ARCHIVES):
            from pandas.io.common import get_handle

            with get_handle(path, "rb", compression="infer", is_text=False) as file:
                data = file.handle.read()
        else:
            data = Path(path).read_bytes()
            data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    except Exception as error:  # each kind of archive has errors of its own
        raise ValueError(f"{path}: {getattr(error, 'strerror', None) or error}") from None
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8", errors)
    except UnicodeDecodeError as error:
        line = len(data[: error.start + 1].splitlines())
        raise ValueError(f"{path}, line {line}: not UTF-8. Save it as UTF-8.") from None
    # Files that were joined have a byte order mark at the start of each.
    return re.sub("(?m)^\ufeff", "", text.replace("\r\n", "\n").replace("\r", "\n"))


def records(
    path: str | Path,
    lines: Sequence[str],
    delimiter: str,
    width: int,
    first_line: int = 1,
    quotes: bool = True,
) -> list[tuple[np.ndarray, pa.Table]]:
    """For each number of fields, the records that have so many and the lines that they start on.

    `width` is the usual number. An empty line is a record of empty fields.
    """
    text = "\n".join(lines)
    groups = _parse(text, delimiter, width, quotes)
    if not quotes or '"' not in text:
        return [(places + first_line, table) for places, table in groups]
    spans = np.ones(sum(len(places) for places, _ in groups), np.int64)
    for places, table in groups:
        spans[places] += sum(pc.count_substring(column, "\n").to_numpy() for column in table)
    starts = spans.cumsum() - spans
    for place in np.flatnonzero(spans > 1):
        start = starts[place]
        if not _is_one_record(lines[start : start + spans[place]], delimiter, width):
            raise ValueError(
                f"{path}, line {start + first_line}: a quote is not closed, so the lines after it "
                'would be lost. Close it, or write a quote inside a quoted field as "".'
            )
    return [(starts[places] + first_line, table) for places, table in groups]


def _parse(
    text: str, delimiter: str, width: int, quotes: bool
) -> list[tuple[np.ndarray, pa.Table]]:
    """As `records`, with each record's position in place of its line."""
    others = defaultdict(dict)

    def set_aside(row: csv.InvalidRow) -> str:
        others[row.actual_columns][row.number - 1] = row.text
        return "skip"

    if quotes and ' "' in text:  # Arrow takes a quote after a space for text
        text = re.sub(f'({re.escape(delimiter)}) +"', r'\1"', text)
    data, names = f"{text}\n".encode(), [str(place) for place in range(width)]
    table = csv.read_csv(
        pa.BufferReader(data),
        csv.ReadOptions(
            use_threads=False, block_size=min(len(data), 2**30) + 1, column_names=names
        ),
        csv.ParseOptions(
            delimiter=delimiter,
            quote_char=quotes and '"',
            newlines_in_values=quotes,
            ignore_empty_lines=False,
            invalid_row_handler=set_aside,
        ),
        csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
    )
    aside = [place for rows in others.values() for place in rows]
    groups = [(np.delete(np.arange(len(table) + len(aside)), aside), table)]
    for count, rows in others.items():
        places = np.array(list(rows))
        found = _parse("\n".join(rows.values()), delimiter, count, quotes)
        groups += [(places[within], table) for within, table in found]
    return groups


def _is_one_record(lines: Sequence[str], delimiter: str, width: int) -> bool:
    """Whether a quoted field rightly holds these line breaks, or has swallowed other records."""
    mark = re.escape(delimiter)
    field = f'(?: *"[^"]*(?:""[^"]*)*" *|(?! *")[^{mark}\n]*)'
    if not re.fullmatch(f"{field}(?:{mark}{field})*", "\n".join(lines)):
        return not any(line.strip() for line in lines[1:])
    # Two stray quotes pair up. The lines between them then have numbers where the first has.
    first, *others = (line.split(delimiter) for line in lines)
    numeric = [place for place, text in enumerate(first[:width]) if NUMBER.fullmatch(text)]
    return not any(
        len(fields) >= width and any(NUMBER.fullmatch(fields[place]) for place in numeric)
        for fields in others
    )


def _find_header(
    path: str | Path,
    lines: Sequence[str],
    known: Mapping[str, str],
    needed: Sequence[str],
    layout: Sequence[str],
) -> tuple[int, str, list[str]]:
    """The number of lines before the records, the delimiter, and each field's name or ""."""
    best: list[str] = []
    for number, line in enumerate(lines[:100]):
        for delimiter in DELIMITERS:
            _, table = _parse(line, delimiter, 1, True)[-1]
            fields = [column[0].as_py().strip() for column in table]
            header = [known.get(_key(field), "") for field in fields]
            best = max(best, header, key=lambda names: len(set(names) & set(needed)))
            if set(header) >= set(needed):
                _check_distinct(f"{path}, line {number + 1}", header)
                for place, title in enumerate(lines[:number], start=1):
                    parts = title.split(delimiter)
                    if (
                        len(parts) == len(header)
                        and sum(map(bool, map(NUMBER.fullmatch, parts))) > 1
                    ):
                        raise ValueError(f"{path}, line {place}: a record comes before the header.")
                return number + 1, delimiter, header
            # A title has few fields, and a header no numbers.
            is_record = sum(map(bool, fields)) > len(layout) / 2 and any(
                map(NUMBER.fullmatch, fields)
            )
            if layout and is_record and len(set(best) & set(needed)) < 2:
                return number, delimiter, [known.get(_key(name), "") for name in layout]
    raise MissingColumnsError(path, [name for name in needed if name not in best])


def _check_distinct(where: str, header: Sequence[str]) -> None:
    for name in filter(None, header):
        if header.count(name) > 1:
            raise ValueError(f"{where}: two columns give the {name}.")


def _read_parquet(
    path: str | Path, known: Mapping[str, str], needed: Sequence[str]
) -> pd.DataFrame:
    import pandas as pd

    try:
        fields = parquet.ParquetDataset(path).schema.names
        header = [known.get(_key(field), "") for field in fields]
        _check_distinct(str(path), header)
        if absent := [name for name in needed if name not in header]:
            raise MissingColumnsError(path, absent)
        wanted = {field: name for field, name in zip(fields, header, strict=True) if name}
        table = parquet.read_table(path, columns=list(wanted))
    except (OSError, pa.ArrowException) as error:
        raise ValueError(f"{path} cannot be read as Parquet: {error}") from None
    texts = {}
    for field, name in wanted.items():
        column = table[field]
        try:
            if pa.types.is_nested(column.type):
                column = pc.binary_join(column.cast(pa.list_(pa.string())), "|")
            text = pc.utf8_trim_whitespace(column.cast(pa.large_string()).fill_null(""))
        except pa.ArrowException:
            raise ValueError(f"{path}: {field} cannot be of type {table[field].type}.") from None
        texts[name] = text.to_pandas()
    frame = pd.DataFrame(texts, dtype="string")
    return frame.set_axis(pd.RangeIndex(1, len(frame) + 1, name="row"))


def _key(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())
