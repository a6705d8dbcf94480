"""Finds a model's files, in a directory or on the Hugging Face Hub. Nothing here runs or unpickles a file."""

import contextlib
import json
import os
from collections import UserDict
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from gradice.core.errors import ArgumentError, GradiceError
from gradice.core.text import escape_unprintable
from gradice.lm.hub import HubError, Repository

CONFIG, GENERATION_CONFIG, TOKENIZER_CONFIG = "config.json", "generation_config.json", "tokenizer_config.json"
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
VOCABULARIES = ("tokenizer.json", "vocab.json", "tokenizer.model")
SMALL_FILES = (
    *(CONFIG, GENERATION_CONFIG, TOKENIZER_CONFIG, *VOCABULARIES, "merges.txt"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template.jinja"),
)
TEMPLATE_DIRECTORY = "additional_chat_templates"


class ModelError(GradiceError):
    """A pretrained model's files are missing or damaged, or describe a model that gradice does not implement."""


class SmallFiles(UserDict[str, bytes]):
    """The contents of a model's configuration and tokenizer files, by name. A model stores them for `lm.save`."""

    def __repr__(self) -> str:
        return f"SmallFiles({list(self)})"


class ModelSource:
    """A local directory, or the name of a model on the hub, whose files are downloaded on first use.

    Attributes:
        directory: The directory that contains every file fetched so far.
    """

    def __init__(self, name_or_directory: Any) -> None:
        if not isinstance(name_or_directory, str | os.PathLike) or not str(name_or_directory):
            raise ArgumentError(
                f"A model is given by its name on the hub or by its directory, not {name_or_directory!r}."
            )
        self.name = os.fspath(name_or_directory)
        self.directory = Path(self.name)
        self._repository: Repository | None = None
        if os.path.isdir(self.name):
            return
        if os.path.exists(self.name) or not isinstance(name_or_directory, str):
            raise self.make_error(f"It is not a directory. Pass the directory that contains {CONFIG}.")
        with self._translate_hub_errors():
            self._repository = Repository(self.name, CONFIG)
        self.directory = self._repository.directory

    def make_error(self, problem: str) -> ModelError:
        return ModelError(f"Cannot use the model {self.name!r}. {escape_unprintable(problem)}")

    def check_reachable(self, filename: str) -> None:
        """Raises an error if `filename` is missing only because the hub is unreachable and the cache lacks it."""
        if self._repository:
            with self._translate_hub_errors():
                self._repository.check_reachable(filename)

    def read_small_files(self) -> SmallFiles:
        filenames = {*list_small_files(self.directory)}
        if self._repository:
            with self._translate_hub_errors():
                listing = self._repository.list_files(TEMPLATE_DIRECTORY)
            filenames |= {*SMALL_FILES, *filter(_is_template_name, listing)}
        return SmallFiles(
            {name: self._read_file(path) for name in sorted(filenames) if (path := self._fetch_file(name))}
        )

    def parse_json(self, filename: str, content: bytes | None) -> dict[str, Any]:
        """Returns the JSON object in `content`, which was read from `filename`."""
        if content is None:
            raise self.make_error(f"It has no {filename}.")
        try:
            parsed = json.loads(content)
        except (ValueError, RecursionError) as error:
            raise self.make_error(f"Its {filename} is truncated or damaged: {error}.") from error
        if not isinstance(parsed, dict):
            raise self.make_error(f"Its {filename} does not contain a JSON object.")
        return parsed

    def fetch_weight_files(self, explicit_filename: Any = None) -> list[Path]:
        """Returns the one safetensors file, or the shards that the index lists.

        Args:
            explicit_filename: The configuration's `transformers_weights`, which replaces the default filenames.
        """
        if explicit_filename is not None:
            if not (
                isinstance(explicit_filename, str) and _is_shard_name(explicit_filename.removesuffix(".index.json"))
            ):
                raise self.make_error(
                    f"The transformers_weights in its {CONFIG} is {explicit_filename!r}, and must name a safetensors "
                    "file or index in the same directory."
                )
            path = self._require_file(explicit_filename)
        elif (default_path := self._fetch_file(WEIGHTS) or self._fetch_file(INDEX)) is not None:
            path = default_path
        else:
            self.check_reachable(WEIGHTS)
            self.check_reachable(INDEX)
            raise self.make_error(
                f"It has no {WEIGHTS}. Pickled weights, such as pytorch_model.bin, are never read, because loading "
                "them can run code. Convert them with save_pretrained in transformers."
            )
        if path.suffix == ".safetensors":
            return [path]
        weight_map = self.parse_json(path.name, self._read_file(path)).get("weight_map")
        if not isinstance(weight_map, dict) or not all(map(_is_shard_name, weight_map.values())):
            raise self.make_error(
                f"The weight_map in its {path.name} must name only safetensors files in the same directory."
            )
        return [self._require_file(shard) for shard in sorted(set(weight_map.values()))]

    def _fetch_file(self, filename: str) -> Path | None:
        if self._repository:
            with self._translate_hub_errors():
                return self._repository.fetch_file(filename)
        # A broken link counts as present, so that reading it is an error.
        return path if os.path.lexists(path := self.directory / filename) else None

    def _require_file(self, filename: str) -> Path:
        if (path := self._fetch_file(filename)) is None:
            self.check_reachable(filename)
            raise self.make_error(f"Its {filename} is missing.")
        return path

    def _read_file(self, path: Path) -> bytes:
        try:
            return path.read_bytes()
        except OSError as error:
            raise self.make_error(f"Its {path.name} cannot be read: {error.strerror}.") from error

    @contextlib.contextmanager
    def _translate_hub_errors(self) -> Iterator[None]:
        try:
            yield
        except HubError as error:
            cause = error.__cause__
            raise self.make_error(f"{error} ({summarize_error(cause)})" if cause else str(error)) from cause


def list_small_files(directory: Path) -> list[str]:
    """Lists the configuration and tokenizer files that exist in `directory`, relative to it."""
    templates = sorted(f"{TEMPLATE_DIRECTORY}/{path.name}" for path in directory.glob(f"{TEMPLATE_DIRECTORY}/*.jinja"))
    return [name for name in (*SMALL_FILES, *templates) if os.path.lexists(directory / name)]


def summarize_error(error: BaseException) -> str:
    """Formats another library's error as one line of a readable length."""
    text = " ".join(f"{type(error).__name__}: {error}".split())
    return escape_unprintable(text if len(text) <= 300 else text[:300] + "...")


def _is_shard_name(name: Any) -> bool:
    return isinstance(name, str) and name.endswith(".safetensors") and os.path.basename(name) == name


def _is_template_name(name: str) -> bool:
    return name.endswith(".jinja") and str(PurePosixPath(name).parent) == TEMPLATE_DIRECTORY
