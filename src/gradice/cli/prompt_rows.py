"""Validates the rows of a prompt file, and splits them into a training set and a held-out set."""

import json
import unicodedata
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gradice.cli.data_files import MAX_NESTING_DEPTH, NESTING_PROBLEM, PromptError, RowLocation, read_rows
from gradice.core.text import format_names

MAX_HELD_OUT = 64
MAX_PROMPT_CHARACTERS = 2_000_000

STANDARD_ROLES = ("system", "user", "assistant", "tool")
REWARD_ARGUMENTS = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")


@dataclass(frozen=True)
class PromptRow:
    """One row of a prompt file. `prompt` is a string or a list of chat messages, and `columns` has the rest."""

    location: RowLocation
    prompt: Any
    columns: dict[str, Any]

    @property
    def text(self) -> str:
        """The prompt, or the text of its last message."""
        return self.prompt if isinstance(self.prompt, str) else "".join(list_text_parts(self.prompt[-1]))

    def parse_template_variables(self) -> dict[str, Any]:
        """Returns what the columns `tools` and `chat_template_kwargs` pass to the chat template."""
        variables = self._parse_json_column("chat_template_kwargs", dict, "an object") or {}
        tools = self._parse_json_column("tools", list, "a list")
        return variables | {"tools": tools} if tools else variables

    def _parse_json_column(self, name: str, expected_type: type, description: str) -> Any:
        value = self.columns.get(name)
        try:
            value = json.loads(value or "null") if isinstance(value, str) else value
        except (ValueError, RecursionError) as error:
            raise self.location.make_error(f"has text in its column {name!r} that is not JSON: {error}.") from error
        if value is not None and not isinstance(value, expected_type):
            raise self.location.make_error(f"must have {description} in its column {name!r}, or that as JSON text.")
        return value


def read_prompt_rows(file: str, prompt_column: str = "prompt") -> list[PromptRow]:
    located_rows = read_rows(file, template_columns=(prompt_column, "tools", "chat_template_kwargs"))
    if rows := [_parse_row(location, columns, prompt_column) for location, columns in located_rows]:
        return rows
    raise PromptError(f"{file!r} has no prompts. Each row needs one in the column {prompt_column!r}.")


def list_text_parts(message: dict[str, Any]) -> list[str]:
    """Returns the message's content, or the text of each of its typed parts."""
    content = message.get("content") or []
    return [content] if isinstance(content, str) else [p["text"] for p in content if isinstance(p.get("text"), str)]


def split_held_out(rows: Sequence[PromptRow]) -> tuple[list[PromptRow], list[PromptRow]]:
    """Returns the rows to train on, and a tenth to score. A prompt that is repeated is in one set only."""
    keys = [_serialize_prompt(row) for row in rows]
    distinct_keys = sorted(set(keys), key=lambda key: (zlib.crc32(key.encode()), key))
    if len(distinct_keys) < 2:
        raise PromptError(
            f"{rows[0].location.file!r} has only one prompt, so none can be held out. Add more, or --held-out."
        )
    held_out_keys = set(distinct_keys[: min(-(-len(distinct_keys) // 10), MAX_HELD_OUT)])
    held_out = [row for row, key in zip(rows, keys, strict=True) if key in held_out_keys]
    return [row for row, key in zip(rows, keys, strict=True) if key not in held_out_keys], held_out


def exclude_held_out(rows: Sequence[PromptRow], held_out: Sequence[PromptRow]) -> list[PromptRow]:
    """Returns the rows whose prompt is not in `held_out`."""
    held_out_keys = set(map(_serialize_prompt, held_out))
    if training := [row for row in rows if _serialize_prompt(row) not in held_out_keys]:
        return training
    raise PromptError(
        f"Every prompt of {rows[0].location.file!r} is also in {held_out[0].location.file!r}, so none is left to "
        "train on. Pass other prompts as --held-out, or omit it to hold out a tenth."
    )


def _serialize_prompt(row: PromptRow) -> str:
    return json.dumps(row.prompt, sort_keys=True, default=str)


def _parse_row(location: RowLocation, columns: Any, prompt_column: str) -> PromptRow:
    make_error = location.make_error
    if _is_too_deep(columns):
        raise make_error(NESTING_PROBLEM)
    if not isinstance(columns, dict):
        raise make_error(f'must be an object, as in {{"{prompt_column}": "Hello"}}.')
    if prompt_column not in columns:
        raise make_error(
            f"has no column {prompt_column!r}. Its columns are {format_names(columns) if columns else 'none'}. "
            "Name the prompts' column with --prompt-column. In CSV, separate the cells with commas."
        )
    prompt = columns.pop(prompt_column)
    if not (prompt and (isinstance(prompt, str) or (isinstance(prompt, list) and all(map(_is_message, prompt))))):
        raise make_error('must have some text as its prompt, or a list of {"role": ..., "content": ...}.')
    length = len(prompt if isinstance(prompt, str) else json.dumps(prompt, ensure_ascii=False, default=str))
    if length > MAX_PROMPT_CHARACTERS:
        raise make_error(f"has a prompt of {length:,} characters, over the limit of {MAX_PROMPT_CHARACTERS:,}.")
    for role in () if isinstance(prompt, str) else (message["role"] for message in prompt):
        # A chat template compares roles exactly, and silently prints or drops one that is misspelt.
        if role not in STANDARD_ROLES and (normalized := _normalize_role(role)) in STANDARD_ROLES:
            raise make_error(f"has the role {role!r}. Write it as {normalized!r}.")
    for name in columns.keys() & REWARD_ARGUMENTS:
        raise make_error(f"has a column {name!r}, which is an argument of the reward already. Rename it.")
    return PromptRow(location, prompt, columns)


def _is_too_deep(value: Any) -> bool:
    containers = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_NESTING_DEPTH):
        children = (child for parent in containers for child in (parent.values() if type(parent) is dict else parent))
        if not (containers := [child for child in children if isinstance(child, dict | list)]):
            return False
    return True


def _normalize_role(role: str) -> str:
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", role))).lower()


def _is_message(message: Any) -> bool:
    if not (isinstance(message, dict) and isinstance(message.get("role"), str)):
        return False
    content = message.get("content")
    if isinstance(content, list):
        return all(isinstance(part, dict) for part in content)
    return isinstance(content, str) or (content is None and bool(message.get("tool_calls")))
