"""The program and the trainer behind `gradice tune`."""

import functools
import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradice.cli.main_thread import Interrupted, MainThreadExecutor
from gradice.cli.policies import TruncationMask, TunedPolicy, build_decoder, build_policy, contains_stop_token
from gradice.cli.prompts import PromptBatch, PromptDataset
from gradice.cli.rewards import Completion, RewardError, RewardSet, ScoredBatch
from gradice.cli.settings import TuningSettings
from gradice.cli.tokenization import decode_completion, find_end_of_turn_tokens, is_continuation
from gradice.core.context import Context
from gradice.language.costs import cost, metric
from gradice.language.generation import Generation, generate, kl_penalty
from gradice.language.host.blackbox import blackbox
from gradice.language.plates import plate
from gradice.lm.configuration import import_transformers
from gradice.lm.transformer import Transformer
from gradice.programs.run import run
from gradice.train.loop import NonFiniteError
from gradice.train.step.reuse import Reuse
from gradice.train.trainer import Trainer

_SITE = "answer"
_EVALUATION_BATCH_SIZE = 16


class Tuner:
    """Trains a policy, which starts as `model`, to maximise the reward of its completions of `dataset`.

    Args:
        config: Additions to the settings that identify the run.
        trainer_options: Passed to `Trainer`.

    Attributes:
        policy: The trainable model.
        stop_tokens: The tokens that end a completion.
        latest_batches: The scored completions of the last step, with one batch for each accumulated part.
        log_history: What reward functions get as `trainer_state.log_history`.
    """

    def __init__(
        self,
        model: Transformer,
        tokenizer: Any,
        dataset: PromptDataset,
        rewards: RewardSet,
        settings: TuningSettings,
        directory: Path | None = None,
        config: dict[str, Any] | None = None,
        **trainer_options: Any,
    ) -> None:
        self._tokenizer, self._dataset, self._rewards, self.settings = tokenizer, dataset, rewards, settings
        self.stop_tokens = _collect_stop_tokens(model, tokenizer)
        self._main_thread = MainThreadExecutor()
        self._reward_error: RewardError | Interrupted | None = None
        self._decode_greedily = run(self._generate_batch, greedy=True)
        self.latest_batches: list[ScoredBatch] = []
        self._latest_step: int | None = None
        self.log_history: list[dict[str, float]] = []
        self.policy = build_policy(model, settings.rank, settings.dtype, settings.seed)
        part_count, reuses_completions = settings.gradient_accumulation_steps, settings.update_count > 1
        self.trainer = Trainer(
            self._run_program,
            self.policy,
            settings.build_optimizer(),
            estimators={_SITE: settings.build_estimator()},
            accumulate=1 if reuses_completions else part_count,
            reuse=Reuse(settings.update_count, part_count) if reuses_completions else None,
            directory=directory,
            seed=settings.seed,
            config=settings.build_checkpoint_config() | {"prompts": dataset.compute_checksum()} | (config or {}),
            **trainer_options,
        )

    def fit(self, steps: int, **options: Any) -> None:
        """Trains up to step `steps`. `options` are those of `Trainer.fit`."""
        batches = functools.partial(
            self._dataset.iterate_batches, size=self.settings.prompts_per_step, seed=self.settings.seed
        )
        self._reward_error = self._latest_step = None
        try:
            self._main_thread.run_worker(lambda: self.trainer.fit(batches, steps=steps, **options), self.trainer.stop)
        except NonFiniteError as error:
            if self._reward_error is None:
                raise
            for note in getattr(error, "__notes__", ()):
                self._reward_error.add_note(note)
            raise self._reward_error from self._reward_error.__cause__

    def evaluate_policy(self) -> ScoredBatch:
        """Scores the current policy's greedy completion of each held-out prompt."""
        return self._evaluate(self.policy, self.trainer.step)

    def evaluate_base(self) -> ScoredBatch:
        """The same for the untuned model. A new policy equals it, and reuses the same compiled function."""
        return self._evaluate(build_policy(self.policy.base, self.settings.rank, self.settings.dtype, 0), 0)

    def _evaluate(self, policy: TunedPolicy, step: int) -> ScoredBatch:
        indices, completions = self._dataset.held_out, []
        size, length = min(len(indices), _EVALUATION_BATCH_SIZE), self._dataset.get_max_length(indices)
        for start in range(0, len(indices), size):
            self._main_thread.check_interrupted()
            batch_indices = indices[start : start + size]
            # The last batch is padded, since a shorter one would compile again.
            batch = self._dataset.make_batch([*batch_indices, *indices[: size - len(batch_indices)]], length)
            tokens, mask = jax.device_get(self._decode_greedily(policy, batch, key=jax.random.key(0)))
            completions += self._decode_completions(batch_indices, tokens, mask)
        return self._score_completions(completions, step)

    def _run_program(self, policy: TunedPolicy, batch: PromptBatch, context: Context) -> None:
        settings, decoder = self.settings, build_decoder(policy)
        if settings.mask_truncated:
            decoder = TruncationMask(decoder, self.stop_tokens)
        row_shape = jax.ShapeDtypeStruct((len(self._rewards.names) + 3,), jnp.float32)
        with plate("prompts", batch) as prompt:
            y = self._generate(decoder, prompt, settings.sampled_length)
            tokens, mask, entropy = (x[: settings.max_tokens] for x in (y.tokens, y.mask, y.entropy))
            score_batch = blackbox(self._score_batch, row_shape, batched=True)
            imputed, total, deviation, *rewards = score_batch(prompt["row"], prompt["group"], tokens, mask)
            cost("penalty", -imputed)

            _report_defined_mean("reward", total)
            _report_defined_mean("reward_std", deviation)
            for name, reward in zip(self._rewards.names, rewards, strict=True):
                _report_defined_mean(f"rewards/{name}/mean", reward)
                metric(f"rewards/{name}/coverage", (~jnp.isnan(reward)).astype(float))
            token_count = mask.sum(dtype=float)
            metric("tokens", token_count)
            metric("truncated", (~contains_stop_token(tokens, self.stop_tokens)).astype(float))
            metric("entropy", entropy.sum() / token_count, weight=token_count)
            if settings.kl:
                metric("kl", kl_penalty("divergence", y, policy.base, settings.kl))
        metric("learning_rate", settings.build_schedule()(context.step))

    def _generate_batch(self, policy: TunedPolicy, batch: PromptBatch) -> tuple[jax.Array, jax.Array]:
        decoder = build_decoder(policy)
        with plate("prompts", batch) as prompt:
            y = self._generate(decoder, prompt, self.settings.max_tokens)
            return y.tokens, y.mask

    def _generate(self, decoder: Any, prompt: PromptBatch, length: int) -> Generation:
        options: dict[str, Any] = {"stop": self.stop_tokens, "temperature": self.settings.temperature}
        return generate(_SITE, decoder, prompt["tokens"], length, prompt_mask=prompt["mask"], **options)

    def _score_batch(self, indices: np.ndarray, groups: np.ndarray, tokens: np.ndarray, mask: np.ndarray) -> np.ndarray:
        """Returns, for each completion, the result of `summarize_groups` and then each function's reward."""
        result = np.full((len(indices), len(self._rewards.names) + 3), np.nan, np.float32)
        if self._reward_error is not None:  # a later part of the failed step, or the trainer's search for the NaN
            return result
        order = np.lexsort((groups, indices))  # as in TRL, the completions of one prompt are adjacent
        completions = self._decode_completions(indices[order].tolist(), tokens[order], mask[order])
        try:
            batch = self._score_completions(completions, self.trainer.step)
        except (RewardError, Interrupted) as error:
            # JAX would log a traceback for an exception. The NaN stops the trainer just as safely, and `fit` raises.
            self._reward_error = error
            return result
        if self._latest_step != self.trainer.step:
            self._latest_step, self.latest_batches = self.trainer.step, []
        self.latest_batches.append(batch)
        result[order] = np.hstack([summarize_groups(batch.totals, groups[order]), batch.rewards])
        return result

    def _score_completions(self, completions: Sequence[Completion], step: int) -> ScoredBatch:
        epochs_per_step = self.settings.prompts_per_step / len(self._dataset.training)
        trainer_state = import_transformers().TrainerState(
            global_step=step,
            max_steps=self.settings.steps,
            epoch=step * epochs_per_step,
            num_train_epochs=math.ceil(self.settings.steps * epochs_per_step),
            logging_steps=1,
            log_history=self.log_history[:step],
        )
        return self._main_thread.call(lambda: self._rewards.score_completions(completions, trainer_state))

    def _decode_completions(self, indices: Sequence[int], tokens: np.ndarray, mask: np.ndarray) -> list[Completion]:
        completions = []
        for index, padded_tokens, token_mask in zip(indices, tokens, mask, strict=False):
            row, completion_tokens = self._dataset.rows[index], padded_tokens[token_mask].tolist()
            text_tokens = [token for token in completion_tokens if token not in self.stop_tokens]
            preceding_tokens = self._dataset.tokens[index] if is_continuation(row.prompt) else ()
            text = decode_completion(self._tokenizer, text_tokens, preceding_tokens)
            completions.append(Completion(row, completion_tokens, text))
        return completions


def summarize_groups(totals: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Returns three columns: the reward to train on, `totals`, and the standard deviation of each one's group.

    A total is NaN if no function applies. It is replaced by the mean of its group, which gives it no advantage. The
    members of a group are adjacent in `groups`.
    """
    result = np.stack([totals, totals, np.full_like(totals, np.nan)], axis=1)
    for start, end in itertools.pairwise([0, *(np.flatnonzero(np.diff(groups)) + 1), len(groups)]):
        is_missing = np.isnan(totals[start:end])
        defined = totals[start:end][~is_missing].astype(np.float64)
        result[start:end][is_missing, 0] = defined.mean() if len(defined) else 0
        if len(defined) > 1:
            result[start:end, 2] = defined.std(ddof=1)
    return result


def _report_defined_mean(name: str, value: jax.Array) -> None:
    metric(name, value, weight=(~jnp.isnan(value)).astype(float))


def _collect_stop_tokens(model: Transformer, tokenizer: Any) -> tuple[int, ...]:
    """Returns the model's and the tokenizer's EOS, and the chat template's end of turn, if the model can emit them."""
    tokens = (*model.stop_tokens, tokenizer.eos_token_id, *find_end_of_turn_tokens(tokenizer))
    vocabulary_size = model.unembedding.shape[1]
    return tuple(dict.fromkeys(token for token in tokens if token is not None and token < vocabulary_size))
