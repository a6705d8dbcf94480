from datetime import datetime

import numpy as np
import pytest

from gradice import lm
from gradice.cli.data_files import PromptError, RowLocation
from gradice.cli.prompt_rows import PromptRow
from gradice.cli.prompts import PromptDataset
from gradice.cli.settings import TuningSettings
from gradice.cli.tokenization import decode_completion, find_end_of_turn_tokens
from gradice.cli.tuner import Tuner
from gradice.lm.configuration import import_transformers
from tests.lm import tiny

VOCABULARY = ["<unk>", "<s>", "</s>", "▁", "a", "b", "c", "▁a", "▁b", "<|eot|>"]
QUESTION = [{"role": "user", "content": "a"}]


def make_llama_tokenizer(**options):
    vocabulary = {token: index for index, token in enumerate(VOCABULARY)}
    tokenizer = import_transformers().LlamaTokenizer(vocabulary, [("▁", "a"), ("▁", "b")], **options)
    tokenizer.add_tokens(["<|eot|>"], special_tokens=True)
    return tokenizer


def make_prompts(tokenizer, *prompts, template_time=None):
    rows = [PromptRow(RowLocation("file", 1), prompt, {}) for prompt in prompts]
    return PromptDataset(rows, [], tokenizer, 80, 2, template_time)


@pytest.mark.parametrize("add_eos_token", [False, True])
def test_a_string_prompt_has_one_bos_and_no_eos(add_eos_token):
    tokenizer = make_llama_tokenizer(add_bos_token=True, add_eos_token=add_eos_token)
    assert make_prompts(tokenizer, "a b", "<s> a b").tokens == [[1, 7, 8], [1, 7, 8]]


def test_no_bos_is_added_for_a_tokenizer_that_adds_none():
    assert make_prompts(make_llama_tokenizer(add_bos_token=False), "a b").tokens == [[7, 8]]


def test_a_completion_keeps_its_leading_space_only_if_it_continues_text(tmp_path):
    tokenizer = make_llama_tokenizer(chat_template="{% for m in messages %}{{ m.content }}<|eot|>{% endfor %}")
    prompts = make_prompts(tokenizer, "a b", QUESTION, [*QUESTION, {"role": "assistant", "content": "b"}])
    tuner = Tuner(lm.load(tiny.write(tmp_path, eos_token_id=50256)), tokenizer, prompts, None, TuningSettings())
    assert tuner.stop_tokens == (2, 9)
    completions = tuner._decode_completions([0, 1, 2], np.array([[7, 6, 9]] * 3), np.ones((3, 3), bool))
    assert [completion.text for completion in completions] == [" ac", "ac", " ac"]
    assert decode_completion(tokenizer, [4, 6], [7, 8]) == "ac"


@pytest.mark.parametrize(
    ("turn", "expected"),
    [
        ("{{ m.content }} <|eot|>\n", {9}),
        ("<|eot|>{{ m.content }}", {9}),
        ("{{ m.content }}</s>", {2}),
        ("{{ m.content }}\n\na b: ", set()),
        ("{{ m.content }}### ", set()),
        ("{{ raise_exception('no') }}", set()),
    ],
)
def test_only_a_control_token_ends_a_turn(turn, expected):
    tokenizer = make_llama_tokenizer(chat_template="{% for m in messages %}" + turn + "{% endfor %}")
    assert set(find_end_of_turn_tokens(tokenizer)) == expected


def test_a_message_that_the_template_drops_is_an_error():
    template = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"
    with pytest.raises(PromptError, match="drops the role 'human'"):
        make_prompts(make_llama_tokenizer(chat_template=template), [*QUESTION, {"role": "human", "content": "b"}])


def test_a_chat_template_gets_the_given_time():
    tokenizer = make_llama_tokenizer(
        chat_template="{{ 'a' if strftime_now('%d %b %Y %%d') == '01 Jan 2001 %d' else 'b' }}"
    )
    assert make_prompts(tokenizer, QUESTION, template_time=datetime(2001, 1, 1)).tokens == [[7]]
    assert make_prompts(tokenizer, QUESTION).tokens == [[8]]
