"""The settings of `gradice tune`, and the optimiser and estimator that they select."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import optax

from gradice.estimators.base import Estimator
from gradice.estimators.baselines.standardized import Standardized
from gradice.estimators.score_function.ppo import PPO
from gradice.estimators.score_function.score import Score

# For each method, its estimator for k completions of a prompt, and its default number of updates on them.
METHODS: dict[str, tuple[Callable[[int], Estimator], int]] = {
    "rloo": (Score, 1),
    "grpo": (lambda k: PPO(k, baseline=Standardized()), 1),
    "ppo": (PPO, 4),
}
# Each takes the peak learning rate and the number of steps after the warm-up.
SCHEDULES: dict[str, Callable[[float, int], optax.Schedule]] = {
    "constant": lambda peak, step_count: optax.constant_schedule(peak),
    "linear": lambda peak, step_count: optax.linear_schedule(peak, 0.0, step_count),
    "cosine": optax.cosine_decay_schedule,
}
# Checkpoints store these only if they differ from their defaults, since those of earlier releases lack them.
_OPTIONAL_SETTINGS = ("warmup_steps", "schedule", "gradient_accumulation_steps", "mask_truncated")


@dataclass(frozen=True)
class TuningSettings:
    """The options that determine a run's results, with their defaults. docs/command-line.md describes each."""

    method: str = "rloo"
    updates: int | None = None
    batch_size: int = 4
    samples: int = 8
    max_tokens: int = 32
    temperature: float = 1.0
    kl: float = 0.02
    learning_rate: float = 1e-4
    rank: int = 8
    seed: int = 0
    dtype: str = "float32"
    steps: int = 100
    warmup_steps: int = 0
    schedule: str = "constant"
    gradient_accumulation_steps: int = 1
    mask_truncated: bool = False

    @property
    def update_count(self) -> int:
        return self.updates or METHODS[self.method][1]

    @property
    def prompts_per_step(self) -> int:
        return self.batch_size * self.gradient_accumulation_steps

    @property
    def sampled_length(self) -> int:
        """The number of tokens to sample in training. `TruncationMask` needs one beyond `max_tokens`."""
        return self.max_tokens + self.mask_truncated

    def build_checkpoint_config(self) -> dict[str, Any]:
        """Returns the settings that a resumed run must repeat."""
        omitted = {name for name in _OPTIONAL_SETTINGS if getattr(self, name) == getattr(TuningSettings, name)}
        config = asdict(self) | {"updates": self.update_count}
        return {name: value for name, value in config.items() if name not in {"steps", *omitted}}

    def build_estimator(self) -> Estimator:
        return METHODS[self.method][0](self.samples)

    def build_schedule(self) -> optax.Schedule:
        """Returns the learning rate as a function of the step."""
        decay = SCHEDULES[self.schedule](self.learning_rate, max(self.steps - self.warmup_steps, 1))
        if not self.warmup_steps:
            return decay
        warmup = optax.linear_schedule(0.0, self.learning_rate, self.warmup_steps)
        return optax.join_schedules([warmup, decay], [self.warmup_steps])

    def build_optimizer(self) -> optax.GradientTransformation:
        schedule = self.build_schedule()
        if self.schedule == "constant" and not self.warmup_steps:
            adam = optax.adam(self.learning_rate)  # a schedule would add a counter that earlier checkpoints lack
        else:
            adam = optax.adam(lambda update_index: schedule(update_index // self.update_count))
        optimizer = optax.chain(optax.clip_by_global_norm(1.0), adam)
        if self.update_count > 1 and self.gradient_accumulation_steps > 1:  # each part is a minibatch of `Reuse`
            return optax.MultiSteps(optimizer, self.gradient_accumulation_steps).gradient_transformation()
        return optimizer
