"""Reads a JSON Lines, JSON, CSV or Parquet file as rows. The extension selects the format."""

import functools
import itertools
import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from gradice.core.errors import GradiceError
from gradice.core.extras import import_extra
from gradice.core.text import escape_unprintable
from gradice.lm.files import summarize_error

MAX_LINE_BYTES = 2**27
MAX_NESTING_DEPTH = 100
NESTING_PROBLEM = f"has lists or objects nested deeper than the limit of {MAX_NESTING_DEPTH} levels."


class PromptError(GradiceError):
    """A file of prompts cannot be used."""


class RowLocation(NamedTuple):
    """The 1-based number of a line of JSON Lines, or of a data row in another format."""

    file: str
    number: int
    unit: str = "line"

    def __str__(self) -> str:
        return f"{self.unit} {self.number} of {self.file!r}"

    def make_error(self, problem: str) -> PromptError:
        return PromptError(f"{self.unit.capitalize()} {self.number} of {self.file!r} {escape_unprintable(problem)}")


type LocatedRows = Iterator[tuple[RowLocation, Any]]


def read_rows(file: str, template_columns: Collection[str]) -> LocatedRows:
    """Yields each row with its location. A file with an unknown extension, such as a pipe, is JSON Lines.

    Args:
        file: The path.
        template_columns: The columns that go to the chat template. CSV reads them as text, and Parquet omits the null
            fields that their schema adds.
    """
    try:
        match Path(file).suffix.lower():
            case ".json":
                yield from _read_json(file)
            case ".csv":
                yield from _number_rows(file, _read_csv(file, template_columns))
            case ".parquet":
                yield from _number_rows(file, _read_parquet(file, template_columns))
            case _:
                yield from _read_json_lines(file)
    except OSError as error:
        reason = error.strerror or summarize_error(error)
        raise PromptError(f"Could not read the prompts {file!r}: {reason}.") from error


def _number_rows(file: str, rows: list[Any]) -> LocatedRows:
    """Skips a row whose cells are all empty, as spreadsheets write them."""
    for number, row in enumerate(rows, 1):
        if not (isinstance(row, dict) and row and all(value is None for value in row.values())):
            yield RowLocation(file, number, "row"), row


def _read_json_lines(file: str) -> LocatedRows:
    numbers = itertools.count(1)
    with open(file, "rb") as stream:
        for chunk in iter(functools.partial(stream.readline, MAX_LINE_BYTES + 1), b""):
            if len(chunk) > MAX_LINE_BYTES:
                raise RowLocation(file, next(numbers)).make_error(f"is over the limit of {MAX_LINE_BYTES >> 20} MiB.")
            for content, number in zip(chunk.splitlines(), numbers, strict=False):
                if content.strip():
                    yield (location := RowLocation(file, number)), _parse_json_line(location, content)


def _parse_json_line(location: RowLocation, content: bytes) -> Any:
    try:
        return json.loads(content.decode("utf-8-sig"))
    except RecursionError as error:
        raise location.make_error(NESTING_PROBLEM) from error
    except ValueError as error:
        raise location.make_error(
            f"is not JSON in UTF-8: {getattr(error, 'msg', error)}. Save the file as UTF-8, with one object per line, "
            "or give it the extension of its format: .json, .csv or .parquet."
        ) from error


def _read_json(file: str) -> LocatedRows:
    try:
        document = json.loads(Path(file).read_bytes())
    except RecursionError as error:
        raise PromptError(f"{file!r} {NESTING_PROBLEM}") from error
    except ValueError as error:
        if getattr(error, "msg", None) == "Extra data":  # JSON Lines, which `Dataset.to_json` writes under any name
            return _read_json_lines(file)
        raise PromptError(f"{file!r} is not JSON in UTF-8: {error}. Write an array of objects.") from error
    return _number_rows(file, document if isinstance(document, list) else [document])


def _read_csv(file: str, text_columns: Collection[str]) -> list[dict[str, Any]]:
    arrow, csv = import_extra("pyarrow", "lm"), import_extra("pyarrow.csv", "lm")
    content = Path(file).read_bytes()

    def parse_table(string_columns: Collection[str]) -> Any:
        column_types = dict.fromkeys(string_columns, arrow.string())
        return csv.read_csv(
            arrow.BufferReader(content),
            csv.ReadOptions(block_size=MAX_LINE_BYTES),
            csv.ParseOptions(
                newlines_in_values=True, invalid_row_handler=lambda row: "error" if row.text.strip() else "skip"
            ),
            csv.ConvertOptions(column_types=column_types, null_values=[""], strings_can_be_null=True),
        )

    try:
        table = parse_table(text_columns)
        # `datasets` leaves dates and times as text. Binary is what Arrow infers for invalid UTF-8.
        retyped = [f.name for f in table.schema if arrow.types.is_temporal(f.type) or arrow.types.is_binary(f.type)]
        table = parse_table([*text_columns, *retyped]) if retyped else table
        _check_unique_columns(file, table.column_names)
    except (arrow.ArrowException, UnicodeError) as error:
        raise PromptError(
            f"{file!r} is not valid CSV ({summarize_error(error)}). Save it as UTF-8, with commas between the cells "
            "and the column names on the first line."
        ) from error
    return table.to_pylist()


def _read_parquet(file: str, template_columns: Collection[str]) -> list[dict[str, Any]]:
    arrow, parquet = import_extra("pyarrow", "lm"), import_extra("pyarrow.parquet", "lm")

    def decode_value(value: Any, value_type: Any, omits_nulls: bool) -> Any:
        if value is None:
            return None
        if isinstance(value_type, arrow.JsonType):  # how `datasets` stores values that share no schema
            return json.loads(value)
        if arrow.types.is_struct(value_type):
            # A template tests `"tool_calls" in message`, and the schema gives that field to every message.
            fields = (f for f in value_type if not omits_nulls or value[f.name] is not None or f.name == "content")
            return {f.name: decode_value(value[f.name], f.type, omits_nulls) for f in fields}
        if isinstance(value, list):
            return [decode_value(item, value_type.value_type, omits_nulls) for item in value]
        return value

    try:
        with open(file, "rb") as stream:  # given a string, Arrow would also open URLs
            table = parquet.ParquetFile(stream).read()
        _check_unique_columns(file, table.column_names)
        fields = list(table.schema)
        return [
            {f.name: decode_value(row[f.name], f.type, f.name in template_columns) for f in fields}
            for row in table.to_pylist(maps_as_pydicts="strict")
        ]
    except (arrow.ArrowException, KeyError, ValueError) as error:
        raise PromptError(f"{file!r} is truncated, damaged or not Parquet ({summarize_error(error)}).") from error


def _check_unique_columns(file: str, names: list[str]) -> None:
    for name in names:
        if name and names.count(name) > 1:
            raise PromptError(f"{file!r} has several columns named {name!r}. Rename all but one.")
