"""The trainer: what it is given, and its state between calls of `fit`."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

from gradice.core.checks import as_count, check_signature
from gradice.core.context import Context
from gradice.core.errors import ArgumentError, StateError
from gradice.core.extras import import_extra
from gradice.estimators.base import Estimator
from gradice.train.callbacks import as_callbacks
from gradice.train.data.batches import BatchSource, as_source, is_array_dataset
from gradice.train.data.transfer import shard_variables
from gradice.train.devices import Placement, make_placement
from gradice.train.loop import CompiledLoop, Step
from gradice.train.metrics.history import History
from gradice.train.run import NOT_IN_CALLBACK_MESSAGE, Request, Run
from gradice.train.setup import Progress, Setup
from gradice.train.step.models import Model, collect_distinct_variables
from gradice.train.step.reuse import Reuse, ReusingSteps
from gradice.train.step.schedule_free import ScheduleFreeWeights
from gradice.train.step.steps import ProgramSteps
from gradice.train.step.user_steps import wrap_user_evaluation, wrap_user_update
from gradice.train.storage.best import Best, get_mode_sign, get_validation_name
from gradice.train.storage.directory import RunDirectory
from gradice.train.storage.saving import TRACKER_NAME
from gradice.transforms.optimizer import Optimizer
from gradice.variables.checkpoints.archive import FilePath
from gradice.variables.checkpoints.nesting import MAX_DEPTH, is_nested_too_deeply
from gradice.variables.foreign.boxing import BoxedModel
from gradice.variables.objects.children import iterate_reachable
from gradice.variables.objects.module import is_stateful
from gradice.variables.objects.variable import TrainVar, Variable, assign_all

_STEPS_BETWEEN_VALIDATIONS = 1000


class Trainer:
    """Trains a model on a program's expected loss, and resumes exactly.

    Args:
        program: `program(model, batch)`, which adds costs or returns one. It also gets `context=` if it has that
            parameter. With no data it may leave `batch` out.
        model: A module, which is updated in place, or a pytree of arrays, whose trained copy is `trainer.model`.
        optimizer: An optax transform, or a `gd.Optimizer` for some of the model's weights.
        estimators: As for `gd.expectation`.
        directory: A directory for checkpoints and the log. If it contains a run already, `fit` resumes that.
        devices: The devices over which to shard each batch. The default is one, or with several processes all.
        shard: Whether to split the weights, frozen ones too, and the optimiser's state over the devices, so that each
            contains a part. The model's variables are split at once, and stay so. `devices` is then by default all.
        accumulate: The number of parts in which to compute each batch's gradient, to save memory.
        reuse: A `gd.Reuse`, to make several updates on each step's samples, as PPO does.
        seed: Decides the order of the data and every random sample.
        config: Other settings that identify the run, as JSON values. A directory that has different ones is rejected.
        tensorboard: Whether to also log to `directory/tensorboard`. It needs the `tensorboard` extra.

    Example:
        ```python
        trainer = gd.Trainer(elbo, model, optax.adam(1e-3), directory="run")
        history = trainer.fit(images, steps=10_000, batch_size=100, validation=held_out, best="loss")
        ```
    """

    def __init__(
        self,
        program: Callable[..., Any],
        model: Any,
        optimizer: Any,
        *,
        estimators: Mapping[str, Estimator] | None = None,
        directory: FilePath | None = None,
        devices: Sequence[Any] | None = None,
        shard: bool = False,
        accumulate: int = 1,
        reuse: Reuse | None = None,
        seed: int = 0,
        config: Mapping[str, Any] | None = None,
        tensorboard: bool = False,
    ) -> None:
        if not callable(program) or is_stateful(program):
            raise ArgumentError(
                f"gd.Trainer takes a program, a model and an optimiser, and this {type(program).__name__} is not a "
                "function of (model, batch)."
            )
        boxed = optimizer._get_boxed_model(model) if isinstance(optimizer, Optimizer) else None
        boxed = boxed or BoxedModel(model)
        wrapped_model, placement, parts = (
            Model(model, boxed),
            make_placement(devices, shard),
            as_count(accumulate, "accumulate"),
        )
        wrapped_model.check_trainable()
        with wrapped_model.expose_variables(write_back=placement.splits_state):
            shard_variables(
                wrapped_model.variables | wrapped_model.find_borrowed(), placement
            )  # first, so that optax makes its state in parts too
            if not isinstance(optimizer, Optimizer):
                optimizer = Optimizer(wrapped_model.stateful, optimizer)
            state = collect_distinct_variables(
                {"model": wrapped_model.stateful, "optimizer": optimizer, "estimators": estimators}
            )
        own = set(wrapped_model.variables.values())
        if not own.issuperset(optimizer._weights):
            raise ArgumentError("The gd.Optimizer was made for another model. Pass the optax transform itself.")
        for name, variable in collect_distinct_variables(estimators).items():
            if isinstance(variable, TrainVar) and variable not in own:
                raise ArgumentError(
                    f"The estimator's weight {name!r} would never be trained. Make the estimator an attribute of the "
                    "model, and pass that same object in estimators=."
                )
        given = program, wrapped_model, optimizer, estimators, parts, placement
        program_steps = ProgramSteps(*given) if reuse is None else ReusingSteps(reuse, *given)
        state |= collect_distinct_variables({TRACKER_NAME: program_steps.tracker})
        steps = program_steps.update, program_steps.evaluate, program_steps.explain if reuse is None else None
        setup = _make_setup(wrapped_model, state, steps, placement, directory, seed, config, tensorboard)
        setup = replace(setup, functions=(program,), schedule_free=ScheduleFreeWeights(optimizer))
        self._initialize(setup, parts)

    @classmethod
    def from_step(
        cls,
        step: Callable[[Any, Context], Any],
        state: Any,
        *,
        evaluate: Callable[[Any, Context], Any] | None = None,
        directory: FilePath | None = None,
        devices: Sequence[Any] | None = None,
        shard: bool = False,
        seed: int = 0,
        config: Mapping[str, Any] | None = None,
        tensorboard: bool = False,
    ) -> Self:
        """A trainer for a step of your own, such as one with several optimisers.

        Args:
            step: `step(batch, context)` updates variables and returns a dict of scalars, all of which must be finite.
                The trainer compiles it. In it, `gd.key()` and `key=None` draw from the seed and the step.
            state: Modules and optimisers, alone or in lists and dicts, that contain every variable that `step` writes.
            evaluate: `evaluate(batch, context)` returns a dict of means over the batch. Validation needs it.
            directory: As for `Trainer`.
            devices: As for `Trainer`.
            shard: As for `Trainer`.
            seed: As for `Trainer`.
            config: As for `Trainer`.
            tensorboard: As for `Trainer`.
        """
        variables = collect_distinct_variables(state)
        if not (callable(step) and variables and (evaluate is None or callable(evaluate))):
            raise ArgumentError(
                "Trainer.from_step takes a function of (batch, context), and then the modules and optimisers that it "
                "changes, such as {'model': model, 'optimizer': optimizer}. evaluate, if given, is another function."
            )
        update = wrap_user_update(step, {variable: name for name, variable in variables.items()})
        steps = update, wrap_user_evaluation(evaluate) if evaluate else None, None
        wrapped_model, placement = Model(state, None), make_placement(devices, shard)
        setup = _make_setup(wrapped_model, variables, steps, placement, directory, seed, config, tensorboard)
        shard_variables(wrapped_model.variables | wrapped_model.find_borrowed(), placement)
        self = cls.__new__(cls)
        optimizers = dict.fromkeys(node for _, node in iterate_reachable(state) if isinstance(node, Optimizer))
        self._initialize(
            replace(setup, functions=(step, evaluate), schedule_free=ScheduleFreeWeights(*optimizers)), parts=1
        )
        return self

    def _initialize(self, setup: Setup, parts: int) -> None:
        self._setup, self._parts, self._progress = setup, parts, Progress()
        self._run: Run | None = None

    @property
    def model(self) -> Any:
        """The model: the object given if all its arrays are in modules, and otherwise a copy with current values."""
        return self._setup.model.value

    @property
    def step(self) -> int:
        """The number of steps made so far. A step is one update, or with `reuse=` all the updates on one record."""
        return self._progress.step

    @property
    def history(self) -> History:
        """All that has been measured so far."""
        return History(self._progress.recorder.tables)

    @property
    def best(self) -> Best | None:
        """The `metric`, `step` and `value` of the best validation so far, if `fit` was given `best=`."""
        return self._progress.best

    def fit(
        self,
        data: Any = None,
        *,
        steps: int,
        batch_size: int | None = None,
        validation: Any = None,
        evaluate: Callable[[Any], Mapping[str, Any]] | None = None,
        validate_every: int | None = None,
        best: str | None = None,
        best_mode: str = "min",
        callbacks: Any = (),
        checkpoint_every: int | None = None,
        progress: bool = True,
        new_data: bool = False,
    ) -> History:
        """Trains until `trainer.step` is `steps`, so the same call resumes a run.

        Args:
            data: An array of shape `(examples, ...)` or a tuple or dict of those, which is shuffled for each epoch; a
                list, loader or other iterable of batches; a function from a step to the batches from there on; or
                `None` for a program with no data.
            steps: The step to reach.
            batch_size: The rows in a batch of arrays, over all devices and accumulated parts.
            validation: Arrays, or an iterable of batches that can be read many times.
            evaluate: In place of `validation`, a Python function of the model that returns a dict of numbers. They
                are recorded as `"validation/<name>"`.
            validate_every: The steps between validations: by default an epoch, or 1,000 where that has no length.
                The last step is validated too.
            best: The loss, cost or metric whose validation decides which model `restore_best` brings back.
            best_mode: `"min"` if lower is better, or `"max"`.
            callbacks: `gd.Callback` objects, or functions of `(trainer, metrics)` to call after each step.
            checkpoint_every: The steps between checkpoints. The default is one a minute. A run also saves when it
                ends, fails or is interrupted.
            progress: Whether to show a progress bar on a terminal. It never shows in a pipe or a file.
            new_data: Whether to continue the run in `directory` although `data` or `batch_size` has changed.

        Returns:
            The history of the whole run, from step 0.

        Raises:
            NonFiniteError: If a loss or a gradient is not finite, or a runtime check of the program fails.
            CheckpointError: If `directory` is in use, contains another run or other data, or cannot be read or written.
            Exception: Whatever a black box, a loader or a callback raises. After this and after a `NonFiniteError`,
                the model is as the last whole step left it, the run is saved, and `fit` can be called again.
        """
        if self._run is not None:
            raise StateError("fit was called while this trainer was already running, perhaps from a callback.")
        if batch_size is not None:
            batch_size = as_count(batch_size, "batch_size")
        source = as_source(data, batch_size, self._setup.seed, "data")
        if is_array_dataset(data) and batch_size is None:
            raise ArgumentError("Arrays need a batch_size. To give ready-made batches, put them in a list.")
        if evaluate is not None:
            _check_evaluate(evaluate, validation)
        elif validation is None and (best, validate_every) != (None, None):
            raise ArgumentError(
                "best and validate_every need validation data or evaluate=, as models are judged on nothing else."
            )
        if checkpoint_every is not None and self._setup.run_directory is None:
            raise ArgumentError("checkpoint_every needs a trainer with a directory=.")
        if validate_every is None:
            validate_every = source.epoch or _STEPS_BETWEEN_VALIDATIONS
        get_mode_sign(best_mode, "best_mode")
        request = Request(
            data=data,
            source=source,
            steps=as_count(steps, "steps", minimum=0),
            validation=None if validation is None else self._make_validation_source(validation, batch_size),
            evaluate=evaluate,
            validate_every=as_count(validate_every, "validate_every"),
            best=None if best is None else (get_validation_name(best, "best"), best_mode),
            callbacks=as_callbacks(callbacks),
            checkpoint_every=None if checkpoint_every is None else as_count(checkpoint_every, "checkpoint_every"),
            progress=progress,
            new_data=new_data,
        )
        try:
            self._run = Run(self, self._setup, self._progress, request)
            self._run.execute()
        finally:
            self._run = None
        return self.history

    def log(self, step: int | None = None, /, **scalars: Any) -> None:
        """Adds numbers to the history and the logs, at the current step. Call it from a callback.

        Args:
            step: Another step to record them at. In `on_step`, `trainer.step - 1` is that of the finished step.
            **scalars: One real number for each name. A name must not be one that the trainer records itself.
        """
        if self._run is None:
            raise StateError(NOT_IN_CALLBACK_MESSAGE)
        self._run.log(scalars, self.step if step is None else as_count(step, "step", minimum=0))

    def stop(self) -> None:
        """Makes the running `fit` save and return before its next step. Call it from a callback or another thread."""
        if run := self._run:
            run.stopping = True

    def restore_best(self) -> None:
        """Gives the model the values that it had at its best validation. The step and the history stay as they are."""
        if (best := self.best) is None:
            raise StateError(
                "This trainer has no best model yet. Call fit(..., validation=..., best='loss') first, which also "
                "resumes a finished run, or load that run's best.safetensors with gd.load."
            )
        with self._setup.model.expose_variables(write_back=True):
            assign_all((variable, best._arrays[name]) for name, variable in self._setup.model.variables.items())

    def _make_validation_source(self, validation: Any, batch_size: int | None) -> BatchSource:
        if self._setup.evaluate is None:
            raise ArgumentError("Validation needs Trainer.from_step(..., evaluate=function).")
        if hasattr(validation, "__next__"):
            raise ArgumentError("validation is an iterator, which can be read only once. Pass a list or a loader.")
        part = -(-batch_size // self._parts) if batch_size and is_array_dataset(validation) else None
        return as_source(validation, part, self._setup.seed, "validation")


def _check_evaluate(evaluate: Any, validation: Any) -> None:
    if validation is not None:
        raise ArgumentError("evaluate= takes the place of validation data, so give only one of them.")
    if not callable(evaluate):
        raise ArgumentError(f"evaluate must be a function of the model, not this {type(evaluate).__name__}.")
    check_signature(evaluate, ("model",), "fit's evaluate")


def _make_setup(
    model: Model,
    state: dict[str, Variable],
    steps: tuple[Step, Step | None, Step | None],
    devices: Placement,
    directory: Any,
    seed: int,
    config: Any,
    tensorboard: bool,
) -> Setup:
    """Checks what both kinds of trainer take. `steps` are those that update, evaluate and explain."""
    run_directory = None if directory is None else RunDirectory(directory)
    seed = as_count(seed, "seed", minimum=0)
    if seed >= 2**32:
        raise ArgumentError(f"seed must be below 2**32, as JAX would drop the higher bits of {seed}.")
    try:
        settings = {f"config[{name}]": value for name, value in (config or {}).items()} | {"seed": seed}
        text = json.dumps(settings, sort_keys=True)
    except RecursionError:
        text = None
    except (AttributeError, TypeError, ValueError) as error:
        raise ArgumentError(f"config must be a dict of JSON values: {error}.") from error
    if text is None or is_nested_too_deeply(f"[[{text}]]".encode()):  # at its depth in the manifest
        raise ArgumentError(f"config exceeds a checkpoint's limit of {MAX_DEPTH} levels of nesting. Flatten it.")
    settings = json.loads(text)
    if tensorboard:
        if run_directory is None:
            raise ArgumentError("tensorboard=True needs a directory= to write in.")
        import_extra("tensorboardX", "tensorboard")
    update, evaluate, explain = steps
    return Setup(
        model=model,
        state=state,
        devices=devices,
        seed=seed,
        settings=settings,
        run_directory=run_directory,
        tensorboard=tensorboard,
        update=CompiledLoop(update, devices, seed, state=set(state.values())),
        evaluate=evaluate and CompiledLoop(evaluate, devices, seed, validating=True),
        explain=explain and CompiledLoop(explain, devices, seed),
        functions=(),
        schedule_free=ScheduleFreeWeights(),
    )
