"""Converts prompts to tokens and completions to text, as the model's tokenizer and chat template define them."""

import contextlib
import functools
import itertools
import re
import string
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from gradice.cli.prompt_rows import STANDARD_ROLES, list_text_parts

_COMPLETION_MARKER = "GRADICE_COMPLETION_MARKER"
_CONTROL_TOKEN = re.compile(r"<.+>|\[.+\]")
_DECODING_CONTEXT_TOKENS = 8
# Shadows the function that transformers gives to templates. A template can be passed only data, and no function.
_FIXED_TIME_MACRO = """\
{% macro strftime_now(format) %}
{% set result = namespace(parts=format.split("%%")) %}
{% for directive, value in time_directives %}
{% set result.parts = result.parts | map("replace", directive, value) | list %}
{% endfor %}
{{ result.parts | join("%") }}{% endmacro %}
"""


def get_start_tokens(tokenizer: Any) -> list[int]:
    """Returns the special tokens that the tokenizer puts before a text, such as BOS."""
    encoding = tokenizer("a", return_special_tokens_mask=True)
    pairs = zip(encoding["input_ids"], encoding["special_tokens_mask"], strict=True)
    return [token for token, _ in itertools.takewhile(lambda pair: pair[1], pairs)]


def encode_prompt(
    tokenizer: Any, prompt: Any, start_tokens: list[int], template_time: datetime, variables: dict[str, Any]
) -> list[int]:
    """Returns the tokens that the model continues.

    Args:
        tokenizer: A transformers tokenizer.
        prompt: A list of messages, or a string. A string gets `start_tokens` unless it has them, and never an EOS.
        start_tokens: The result of `get_start_tokens`.
        template_time: The current time, for a chat template that prints it.
        variables: Further variables for the chat template, including `tools`.
    """
    if isinstance(prompt, str):
        tokens = _encode_text(tokenizer, prompt)
        return tokens if tokens[: len(start_tokens)] == start_tokens else start_tokens + tokens
    template = tokenizer.get_chat_template(tools=variables.get("tools"))
    if "strftime_now" in template:
        template = _FIXED_TIME_MACRO + template
        variables = variables | {"time_directives": _expand_time_directives(template_time)}
    text = tokenizer.apply_chat_template(
        prompt,
        chat_template=template,
        tokenize=False,
        continue_final_message=is_continuation(prompt),
        add_generation_prompt=not is_continuation(prompt),
        **variables,
    )
    for message in prompt:
        if message["role"] not in STANDARD_ROLES and any(part.strip() not in text for part in list_text_parts(message)):
            raise ValueError(f"the chat template drops the role {message['role']!r}. Use one of {STANDARD_ROLES}.")
    return _encode_text(tokenizer, text)


def is_continuation(prompt: Any) -> bool:
    """Whether the completion continues the prompt's text, and does not begin a new message."""
    return isinstance(prompt, str) or (prompt[-1]["role"] == "assistant" and not prompt[-1].get("tool_calls"))


def decode_completion(tokenizer: Any, tokens: Sequence[int], preceding_tokens: Sequence[int]) -> str:
    """Returns the text that `tokens` add to `preceding_tokens`.

    A SentencePiece tokenizer drops the space at the start of what it decodes, so decoding needs the context.
    """
    if context := tuple(preceding_tokens[-_DECODING_CONTEXT_TOKENS:]):
        prefix = _decode_context(tokenizer, context)
        text = tokenizer.decode([*context, *tokens], skip_special_tokens=True)
        if text.startswith(prefix):
            return text.removeprefix(prefix)
    return tokenizer.decode(list(tokens), skip_special_tokens=True)


def find_end_of_turn_tokens(tokenizer: Any) -> list[int]:
    """Returns the control tokens that the chat template puts directly after an assistant's message."""
    if not tokenizer.chat_template:
        return []
    request, completion = {"role": "user", "content": "a"}, {"role": "assistant", "content": _COMPLETION_MARKER}
    result = []
    for messages in ([request, completion], [request, completion, request]):
        text = ""
        with contextlib.suppress(Exception):  # a template may reject any conversation, with any error
            text = tokenizer.apply_chat_template(messages, tokenize=False)
        suffix = text.partition(_COMPLETION_MARKER)[2].lstrip()
        for token in _encode_text(tokenizer, suffix):
            if not (token_text := tokenizer.decode([token]).strip()):
                continue
            is_control = token in tokenizer.all_special_ids or _CONTROL_TOKEN.fullmatch(token_text)
            if is_control and suffix.startswith(token_text):  # which excludes the unknown token
                result.append(token)
            break
    return result


@functools.lru_cache(maxsize=1)  # the completions of one prompt are decoded consecutively
def _decode_context(tokenizer: Any, tokens: tuple[int, ...]) -> str:
    return tokenizer.decode(list(tokens), skip_special_tokens=True)


@functools.lru_cache(maxsize=1)
def _expand_time_directives(time: datetime) -> list[tuple[str, str]]:
    """Returns each directive of `strftime`, such as `%d` and `%-d`, with its value at `time`."""
    result = []
    for flag, letter in itertools.product(("", "-"), string.ascii_letters):
        with contextlib.suppress(ValueError):  # Windows rejects an unknown directive
            result.append((f"%{flag}{letter}", time.strftime(f"%{flag}{letter}")))
    return result


def _encode_text(tokenizer: Any, text: str) -> list[int]:
    return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
