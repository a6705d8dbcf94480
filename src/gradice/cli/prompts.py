"""The prompts of `gradice tune` as tokens, and their padded batches."""

import itertools
import json
import zlib
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from typing import Any

import numpy as np

from gradice.cli.prompt_rows import PromptRow
from gradice.cli.tokenization import encode_prompt, get_start_tokens
from gradice.lm.files import summarize_error

# Each batch length is compiled once. A shorter one is not worth that if it saves fewer tokens than this.
_MIN_SAVED_TOKENS = 32

PromptBatch = dict[str, np.ndarray]


class PromptDataset:
    """The prompts to train on and those held out, as tokens. One range of indices covers both.

    Args:
        training: The rows to train on.
        held_out: The rows to score.
        tokenizer: A transformers tokenizer. Its chat template is applied to lists of messages, and not to strings.
        context_length: The maximum number of tokens that the model can read.
        completion_length: The maximum number of tokens in a completion.
        template_time: The current time, for a chat template that prints it.
        template_variables: Variables for the chat template. Those of a row take precedence.
    """

    def __init__(
        self,
        training: Sequence[PromptRow],
        held_out: Sequence[PromptRow],
        tokenizer: Any,
        context_length: int,
        completion_length: int,
        template_time: datetime | None = None,
        template_variables: dict[str, Any] | None = None,
    ) -> None:
        self.rows = [*training, *held_out]
        self.training, self.held_out = range(len(training)), range(len(training), len(self.rows))
        self._tokenizer, self._start_tokens = tokenizer, get_start_tokens(tokenizer)
        self._template_time, self._template_variables = template_time or datetime.now(), template_variables or {}
        self.tokens: list[list[int]] = []
        for row in self.rows:
            self.tokens.append(tokens := self._encode_row(row))
            if len(tokens) + completion_length > context_length:
                raise row.location.make_error(
                    f"has a prompt of {len(tokens):,} tokens. With a completion of {completion_length:,} "
                    f"(--max-tokens), that is more than the {context_length:,} that the model can read.",
                )

    def check_vocabulary(self, vocabulary_size: int) -> None:
        """Rejects a token that the tokenizer has and the model lacks."""
        for row, tokens in zip(self.rows, self.tokens, strict=True):
            if (token := max(tokens)) >= vocabulary_size:
                raise row.location.make_error(
                    f"has the token {self._tokenizer.decode([token])!r}, whose index {token:,} is outside the model's "
                    f"vocabulary of {vocabulary_size:,}. Remove it, or use the tokenizer that belongs to the model.",
                )

    def compute_checksum(self) -> str:
        """Returns a checksum of everything that training reads."""
        return _compute_checksum((self.tokens[index], self.rows[index].columns) for index in self.training)

    def compute_legacy_checksum(self, rows: Sequence[PromptRow]) -> str:
        """Returns the checksum of `rows` in a run that has no record, where strings got every special token."""

        def encode_row(row: PromptRow) -> list[int]:
            if isinstance(row.prompt, str):
                return self._tokenizer(row.prompt, verbose=False)["input_ids"]
            return self._encode_row(row)

        return _compute_checksum((encode_row(row), row.columns) for row in rows)

    def get_max_length(self, indices: Sequence[int]) -> int:
        return max(len(self.tokens[index]) for index in indices)

    def make_batch(self, indices: Sequence[int], length: int) -> PromptBatch:
        tokens, mask = np.zeros((len(indices), length), np.int32), np.zeros((len(indices), length), bool)
        for i, prompt_tokens in enumerate(self.tokens[index] for index in indices):
            tokens[i, -len(prompt_tokens) :], mask[i, -len(prompt_tokens) :] = prompt_tokens, True
        groups = np.arange(len(indices), dtype=np.int32)  # distinguishes the copies of a row at the end of an epoch
        return {"row": np.array(indices, np.int32), "group": groups, "tokens": tokens, "mask": mask}

    def iterate_batches(self, step: int, *, size: int, seed: int) -> Iterator[PromptBatch]:
        """Yields the training batches from `step` on, each padded to the shortest fitting of up to three lengths."""
        longest = self.get_max_length(self.training)
        lengths = [longest, *(longest // divisor for divisor in (2, 4) if longest // divisor >= _MIN_SAVED_TOKENS)]
        first_epoch, skipped = divmod(step * size, len(self.training))
        epochs = (
            np.random.RandomState([seed, i]).permutation(len(self.training)) for i in itertools.count(first_epoch)
        )
        order = itertools.islice(itertools.chain.from_iterable(epochs), skipped, None)
        while True:
            indices = list(itertools.islice(order, size))
            yield self.make_batch(indices, min(length for length in lengths if length >= self.get_max_length(indices)))

    def _encode_row(self, row: PromptRow) -> list[int]:
        if not (isinstance(row.prompt, str) or self._tokenizer.chat_template):
            problem = "has chat messages, but the model has no chat template. Give a string."
            raise row.location.make_error(problem)
        variables = {} if isinstance(row.prompt, str) else self._template_variables | row.parse_template_variables()
        try:
            tokens = encode_prompt(self._tokenizer, row.prompt, self._start_tokens, self._template_time, variables)
        except Exception as error:  # a template may raise anything, as when the roles do not alternate
            raise row.location.make_error(f"cannot be tokenized: {summarize_error(error)}") from error
        if not tokens:
            raise row.location.make_error("has a prompt with no tokens.")
        return tokens


def _compute_checksum(entries: Iterable[tuple[list[int], dict[str, Any]]]) -> str:
    return f"{zlib.crc32(json.dumps(list(entries), sort_keys=True, default=str).encode()):08x}"
