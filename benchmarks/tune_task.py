"""What both sides of the `tune` benchmark do. The peer's environment imports it too, so it needs no library.

Both add adapters to every matrix of the layers, have a KL penalty, and recompute each layer in the backward pass,
which is TRL's default. The child processes get the task and the model from the environment.
"""

import os
from dataclasses import dataclass

RANK, KL, LEARNING_RATE = 8, 0.02, 1e-5
TASK_VARIABLE, MODEL_VARIABLE = "GRADICE_BENCHMARK_TASK", "GRADICE_BENCHMARK_MODEL"
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_OPENINGS = ["The lighthouse keeper climbed the stairs,", "The night train crossed the plain,"]
_CONTINUATION = " and as the hours went by there was time to think of the towns, the rivers and the people far away,"


@dataclass(frozen=True)
class Task:
    """The size of a step.

    Attributes:
        dtypes: Those in which gradice runs. TRL runs in the first.
        trl_batch_size: TRL accumulates the gradients of this many completions at a time, to fit in memory.
        random_config: The sizes of a Qwen2 model with random weights, or `None` to download a model.
    """

    prompt_count: int
    prompt_length: int
    sample_count: int
    completion_length: int
    dtypes: tuple[str, ...]
    trl_batch_size: int
    random_config: dict[str, int] | None = None

    def build_prompts(self, tokenizer):
        """Returns texts that end mid-sentence, so that completions reach their full length."""
        if self.random_config:
            return [tokenizer.decode([*range(i + 1, i + 1 + self.prompt_length)]) for i in range(self.prompt_count)]
        texts = (opening + _CONTINUATION * 20 for opening in _OPENINGS)
        return [tokenizer.decode(tokenizer(text).input_ids[: self.prompt_length]) for text in texts]


def _name_sizes(*sizes):
    names = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
    return dict(zip(names.split(), sizes, strict=True))


TASKS = {
    "smollm2": Task(2, 200, 8, 32, ("float32", "bfloat16"), 4),
    "random-qwen": Task(8, 256, 8, 256, ("bfloat16",), 32, _name_sizes(151_936, 896, 4864, 24, 14, 2)),  # Qwen2.5-0.5B
    "random-tiny": Task(2, 8, 4, 8, ("bfloat16",), 4, _name_sizes(512, 32, 48, 2, 4, 2)),
}


def get_task():
    return TASKS[os.environ.get(TASK_VARIABLE, "smollm2")]


def get_model_name():
    return os.environ.get(MODEL_VARIABLE, DEFAULT_MODEL)


def get_tokenizer_name():
    return os.path.join(get_model_name(), "tokenizer") if get_task().random_config else get_model_name()


def compute_rewards(completions, completion_ids, **_):
    task = get_task()
    # Sampling ends when every completion has, so a step with only short ones would be too cheap.
    assert len(completions) == task.prompt_count * task.sample_count
    assert max(map(len, completion_ids)) == task.completion_length
    return [float(len(completion)) for completion in completions]
