"""The manual's program needs a download, so `make docs` leaves it out. Here it runs on a tiny model."""

import re
from pathlib import Path

import torch
import transformers

from tests.lm import tiny


def test_the_manual_s_program_learns_and_transformers_loads_the_result(tmp_path, monkeypatch):
    page = (Path(__file__).parents[3] / "docs" / "language-models.md").read_text()
    (program,) = re.findall(r"^```py\n(.*?)^```$", page, re.MULTILINE | re.DOTALL)
    monkeypatch.chdir(tmp_path)
    base = tiny.write("HuggingFaceTB/SmolLM2-135M-Instruct")  # a directory comes before the hub
    names = {}
    exec(program, names)

    def measure_cat_frequency(directory):
        torch.manual_seed(0)
        prompts = torch.tensor([names["prompt"].tolist()] * 4000)
        model = transformers.AutoModelForCausalLM.from_pretrained(directory)
        answers = model.generate(prompts, max_new_tokens=4, do_sample=True, top_k=0, pad_token_id=0)
        return float((answers == tiny.WORDS.index("cat")).any(1).float().mean())

    assert measure_cat_frequency("cats") > measure_cat_frequency(base) + 0.04
