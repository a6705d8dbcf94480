"""A trainer's immutable setup, and the progress that each `fit` advances."""

from dataclasses import dataclass, field
from typing import Any

from gradice.train.callback_states import CallbackStates
from gradice.train.data.batches import BatchFeed, Position
from gradice.train.devices import Placement
from gradice.train.loop import CompiledLoop
from gradice.train.metrics.records import Recorder
from gradice.train.step.models import Model
from gradice.train.step.schedule_free import ScheduleFreeWeights
from gradice.train.storage.best import Best
from gradice.train.storage.directory import RunDirectory
from gradice.variables.objects.variable import Variable
from gradice.variables.staging.closure_snapshot import ClosureSnapshot


@dataclass(frozen=True)
class Setup:
    """What to train, and where.

    Attributes:
        state: Every variable that a step may write, by its name in a checkpoint.
        settings: What else identifies the run, as JSON values.
        explain: Checks the gradient of each cost separately, after a step that was not finite.
        functions: The user's functions that the steps trace.
    """

    model: Model
    state: dict[str, Variable]
    devices: Placement
    seed: int
    settings: dict[str, Any]
    run_directory: RunDirectory | None
    tensorboard: bool
    update: CompiledLoop
    evaluate: CompiledLoop | None
    explain: CompiledLoop | None
    functions: tuple[Any, ...]
    schedule_free: ScheduleFreeWeights


@dataclass
class Progress:
    """How far training has come.

    Attributes:
        callbacks: The state of the callbacks, if the run has a directory to save it in.
        saved_step: The step of the checkpoint that was last written or read.
        feed: A partly consumed iterable and its cursor, from which the next `fit` continues.
        data: The `Source.options` of the data that was last trained on.
        earlier_checksums: The checksums of the in-memory data that the run was trained on before `data`.
        closures: What the user's functions closed over when the steps were traced.
        restored: Whether `data` comes from a checkpoint, and has yet to be compared with what `fit` was given.
        resumed: Whether the run comes from a checkpoint, and its black boxes have yet to be notified.
        hyperparameters: The optimiser's injected constants, as they were when the run began.
        log_size: The length of the log in bytes, if it is known to contain exactly the history.
    """

    position: Position = field(default_factory=Position)
    recorder: Recorder = field(default_factory=Recorder)
    best: Best | None = None
    callbacks: CallbackStates = field(default_factory=CallbackStates)
    saved_step: int | None = None
    feed: tuple[Any, BatchFeed] | None = None
    data: dict[str, int] = field(default_factory=dict)
    earlier_checksums: list[int] = field(default_factory=list)
    closures: ClosureSnapshot | None = None
    restored: bool = False
    resumed: bool = False
    hyperparameters: dict[str, Any] | None = None
    log_size: int | None = None

    @property
    def step(self) -> int:
        return self.position.step
