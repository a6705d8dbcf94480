"""The formats of `--prompts`, and what reaches the chat template."""

import datetime
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gradice import lm
from gradice.cli.data_files import PromptError
from gradice.cli.prompt_rows import read_prompt_rows
from gradice.cli.prompts import PromptDataset
from tests.lm import tiny

ROWS = [
    {"question": "12", "solution": 3, "day": "2024-01-02", "hint": "NA"},
    {"question": 'Say "é",\ntwice', "solution": None, "day": "2024-01-03", "hint": None},
]
JSON_LINES = "".join(json.dumps(row) + "\n" for row in ROWS)
CSV = '\ufeffquestion,solution,day,hint\r\n12,3,2024-01-02,NA\r\n"Say ""é"",\ntwice",,2024-01-03,\r\n,,,\r\n  \r\n'
TOOL = {"type": "function", "function": {"name": "dog"}}
MESSAGES = [
    {"role": "user", "content": [{"type": "text", "text": "red"}]},
    {"role": "assistant", "content": None, "tool_calls": [TOOL]},
    {"role": "tool", "content": [{"type": "text", "text": "green"}]},
]
TEMPLATE = (
    "{{ colour }} {{ animal }} {% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}"
    "{% for m in messages %}{% if 'tool_calls' in m %}? {{ m.tool_calls[0].function.name }} "
    "{% else %}{{ m.content[0].text }} {% endif %}{% endfor %}"
)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", JSON_LINES),
        ("a", JSON_LINES),
        ("a.json", JSON_LINES),
        ("a.json", json.dumps(ROWS, indent=1)),
        ("a.CSV", CSV),
        ("a.parquet", None),
    ],
    ids=["jsonl", "no extension", "lines in json", "json", "csv", "parquet"],
)
def test_each_format_gives_the_same_rows(name, content, tmp_path):
    if content is None:
        pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / name)
    else:
        (tmp_path / name).write_bytes(content.encode())
    rows = read_prompt_rows(str(tmp_path / name), "question")
    assert [{"question": row.prompt} | row.columns for row in rows] == ROWS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"prompt;city\nred;Paris\n", "Its columns are 'prompt;city'.*--prompt-column"),
        ("a.csv", b"prompt,city\nred,Paris,France\n", "Expected 2 columns, got 3"),
        ("a.csv", b"prompt,city\nred,Z\xfcrich\n", "Save it as UTF-8"),
        ("a.csv", b"prompt,city,city\nred,a,b\n", "several columns named 'city'"),
        ("a.csv", b"prompt,city\nred,a\n,b\n", "Row 2 of .* must have some text"),
        ("a.csv", b"prompt,city\n", "has no prompts"),
        ("a.json", b'[{"prompt": "red"},', "is not JSON"),
        ("a.json", b'["red"]', "Row 1 of .* must be an object"),
        ("a.parquet", b"PAR1", "not Parquet"),
    ],
)
def test_a_malformed_file_is_rejected(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(PromptError, match=message):
        read_prompt_rows(str(tmp_path / name))


@pytest.mark.parametrize("storage", ["structs", "json"])
def test_tool_calls_and_template_variables_reach_the_template_from_parquet(storage, tmp_path):
    columns = {"prompt": [MESSAGES] * 2, "tools": [[TOOL], None], "chat_template_kwargs": [{"colour": "blue"}, {}]}
    if storage == "json":
        messages = pa.array([json.dumps(message) for message in MESSAGES * 2], pa.json_())
        columns |= {"prompt": pa.ListArray.from_arrays([0, 3, 6], messages), "tools": [json.dumps([TOOL]), ""]}
    pq.write_table(pa.table(columns | {"day": [datetime.date(2024, 1, 2)] * 2}), tmp_path / "a.parquet")
    rows, tokenizer = read_prompt_rows(str(tmp_path / "a.parquet")), lm.tokenizer(tiny.write(tmp_path))
    tokenizer.chat_template = TEMPLATE
    dataset = PromptDataset(rows, [], tokenizer, 80, 2, template_variables={"colour": "yes", "animal": "cat"})
    assert (rows[0].prompt, rows[0].text) == (MESSAGES, "green")
    assert [[tiny.WORDS[token] for token in tokens] for tokens in dataset.tokens] == [
        ["blue", "cat", "dog", "red", "?", "dog", "green"],
        ["yes", "cat", "red", "?", "dog", "green"],
    ]
    assert dataset.compute_checksum() != PromptDataset(rows, [], tokenizer, 80, 2).compute_checksum()
