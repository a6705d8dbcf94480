"""The `tune` benchmark in TRL's GRPOTrainer, with its default generation."""

import functools
import queue
import tempfile
import threading

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks import tune_task


class StepController(TrainerCallback):
    """`train` owns its loop, so it runs in a thread, and waits after each step until the next is requested."""

    def __init__(self):
        self._requested, self._results = threading.Semaphore(0), queue.Queue()

    def on_train_begin(self, *args, **kwargs):
        self.on_step_end()

    def on_step_end(self, *args, **kwargs):
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self._results.put(None)
        self._requested.acquire()

    def start_training(self, trainer):
        def run_trainer():
            try:
                trainer.train()
            except Exception as error:
                self._results.put(error)

        threading.Thread(target=run_trainer, daemon=True).start()
        self._wait_for_step()

    def run_step(self):
        self._requested.release()
        self._wait_for_step()

    def _wait_for_step(self):
        if error := self._results.get():
            raise error


def build_step(dtype):
    task, controller = tune_task.get_task(), StepController()
    tokenizer = AutoTokenizer.from_pretrained(tune_task.get_tokenizer_name())
    config = GRPOConfig(
        output_dir=tempfile.mkdtemp(),
        per_device_train_batch_size=task.trl_batch_size,
        gradient_accumulation_steps=task.prompt_count * task.sample_count // task.trl_batch_size,
        num_generations=task.sample_count,
        max_completion_length=task.completion_length,
        beta=tune_task.KL,
        learning_rate=tune_task.LEARNING_RATE,
        max_steps=1000,
        bf16=dtype == "bfloat16",
        use_cpu=not torch.cuda.is_available(),
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    rank = tune_task.RANK
    trainer = GRPOTrainer(
        AutoModelForCausalLM.from_pretrained(tune_task.get_model_name(), dtype=getattr(torch, dtype)),
        reward_funcs=tune_task.compute_rewards,
        args=config,
        train_dataset=Dataset.from_dict({"prompt": task.build_prompts(tokenizer)}),
        processing_class=tokenizer,
        peft_config=LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear", task_type="CAUSAL_LM"),
        callbacks=[controller],
    )
    controller.start_training(trainer)
    return controller.run_step


WORKLOADS = {dtype: functools.partial(build_step, dtype) for dtype in ("float32", "bfloat16")}
