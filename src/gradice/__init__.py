"""Gradients where backpropagation stops. The public API is this module and its `nn`, `lm` and `extend`."""

import sys as _sys

from gradice import _pickles, _public, extend, lm, nn
from gradice.core.context import Context
from gradice.core.errors import (
    ArgumentError,
    CheckpointError,
    EstimatorError,
    ExposeError,
    GradiceError,
    PlateError,
    StateError,
)
from gradice.core.primitives.derivatives import box
from gradice.datasets.digits import digits
from gradice.diagnostics.check import CheckResult, check
from gradice.diagnostics.compare import compare
from gradice.diagnostics.table import Comparison, ComparisonRow
from gradice.distributions.base import Distribution
from gradice.distributions.bernoulli import Bernoulli
from gradice.distributions.categorical import Categorical, OneHot
from gradice.distributions.counts import Binomial, Geometric, Poisson
from gradice.distributions.normal import Normal
from gradice.distributions.structured.argmax import Argmax
from gradice.distributions.structured.ranking import Ranking
from gradice.distributions.structured.subset import Subset
from gradice.engine.surrogate.loss import Aux
from gradice.estimators.antithetic.antithetic import Antithetic
from gradice.estimators.antithetic.arm import ARM
from gradice.estimators.antithetic.arms import ARMS
from gradice.estimators.antithetic.disarm import DisARM
from gradice.estimators.base import Estimator
from gradice.estimators.baselines.gae import GAE
from gradice.estimators.baselines.learned import Learned
from gradice.estimators.baselines.leave_one_out import LeaveOneOut
from gradice.estimators.baselines.moving_average import MovingAverage
from gradice.estimators.baselines.standardized import Standardized
from gradice.estimators.control_variates.lax import LAX
from gradice.estimators.control_variates.rebar import REBAR
from gradice.estimators.control_variates.relax import RELAX
from gradice.estimators.draws import Downstream, Draws
from gradice.estimators.enumeration import Enumerate
from gradice.estimators.pathwise import Pathwise
from gradice.estimators.relaxations.gumbel_softmax import GumbelSoftmax
from gradice.estimators.relaxations.gumbel_sparse import GumbelEntmax, GumbelSparsemax
from gradice.estimators.relaxations.imle import IMLE
from gradice.estimators.relaxations.reinmax import ReinMax
from gradice.estimators.relaxations.straight_through import StraightThrough
from gradice.estimators.score_function.importance import Importance
from gradice.estimators.score_function.measure_valued import MeasureValued
from gradice.estimators.score_function.ppo import PPO
from gradice.estimators.score_function.score import Score
from gradice.estimators.without_replacement.sum_and_sample import SumAndSample
from gradice.estimators.without_replacement.unordered_set import UnorderedSet
from gradice.estimators.without_replacement.without_replacement import WithoutReplacement
from gradice.language.best_of import best_of
from gradice.language.control.branches import cond, switch
from gradice.language.control.episodes import end_episode
from gradice.language.costs import cost, metric
from gradice.language.drawn import Drawn
from gradice.language.generation import Generation, generate, kl_penalty
from gradice.language.host.blackbox import blackbox
from gradice.language.host.environment import Environment, Transition
from gradice.language.keys import key
from gradice.language.marginals import marginalize
from gradice.language.names import deterministic, scope
from gradice.language.observations import observe
from gradice.language.plates import average, gather, iwae, plate
from gradice.language.sites import sample, sample_and_log_prob
from gradice.methods.dreg.estimator import DReG
from gradice.methods.flip.estimator import Flip
from gradice.methods.muprop.estimator import MuProp
from gradice.methods.replay.record import Record
from gradice.objectives.adversarial import (
    hinge_discriminator_loss,
    hinge_generator_loss,
    least_squares_discriminator_loss,
    least_squares_generator_loss,
    minimax_discriminator_loss,
    minimax_generator_loss,
    non_saturating_generator_loss,
)
from gradice.objectives.algebra import Objective, Term, term
from gradice.objectives.losses import (
    binary_cross_entropy,
    cross_entropy,
    feature_matching,
    kl_divergence,
    l1_loss,
    l2_loss,
)
from gradice.programs.expectation import expectation
from gradice.programs.graph import Graph, GraphNode
from gradice.programs.particle_posterior import ParticlePosterior
from gradice.programs.plated import Plate, Plated
from gradice.programs.posterior import Posterior, posterior
from gradice.programs.record import record, replay
from gradice.programs.run import run
from gradice.programs.trace import trace
from gradice.train.callbacks import Callback, EarlyStopping, Every
from gradice.train.metrics.history import History
from gradice.train.multihost import PeerError
from gradice.train.run import NonFiniteError
from gradice.train.step.reuse import Reuse
from gradice.train.storage.directory import Best
from gradice.train.trainer import Trainer
from gradice.transforms.grad import grad, value_and_grad
from gradice.transforms.jit import jit
from gradice.transforms.optimizer import Optimizer
from gradice.transforms.parallel import parallel
from gradice.transforms.scan import scan
from gradice.transforms.vmap import vmap
from gradice.transforms.while_loop import while_loop
from gradice.unroll.adaptation import adapt
from gradice.unroll.backprop import FullBackprop, TruncatedBackprop
from gradice.unroll.evolution import PES, ESSingle, FullES, TruncatedES
from gradice.unroll.perturbation import perturb
from gradice.unroll.system import Unroll, UnrollCarry, UnrollMethod
from gradice.variables.checkpoints.checkpoint import LoadReport, load, save
from gradice.variables.objects.collection import VarCollection
from gradice.variables.objects.module import Module
from gradice.variables.objects.random import RandomState, seed
from gradice.variables.objects.variable import NonTrainable, StateVar, TrainRef, TrainVar, Variable
from gradice.variables.staging.substitution import functional, initial_values, use_values, use_variables
from gradice.variables.trees.snapshot import state, update
from gradice.variables.trees.state import FlatState, State, create_path_filters

__version__ = "0.1.0"

__all__ = [
    "ARM",
    "ARMS",
    "GAE",
    "IMLE",
    "LAX",
    "PES",
    "PPO",
    "REBAR",
    "RELAX",
    "Antithetic",
    "Argmax",
    "ArgumentError",
    "Aux",
    "Bernoulli",
    "Best",
    "Binomial",
    "Callback",
    "Categorical",
    "CheckResult",
    "CheckpointError",
    "Comparison",
    "ComparisonRow",
    "Context",
    "DReG",
    "DisARM",
    "Distribution",
    "Downstream",
    "Drawn",
    "Draws",
    "ESSingle",
    "EarlyStopping",
    "Enumerate",
    "Environment",
    "Estimator",
    "EstimatorError",
    "Every",
    "ExposeError",
    "FlatState",
    "Flip",
    "FullBackprop",
    "FullES",
    "Generation",
    "Geometric",
    "GradiceError",
    "Graph",
    "GraphNode",
    "GumbelEntmax",
    "GumbelSoftmax",
    "GumbelSparsemax",
    "History",
    "Importance",
    "Learned",
    "LeaveOneOut",
    "LoadReport",
    "MeasureValued",
    "Module",
    "MovingAverage",
    "MuProp",
    "NonFiniteError",
    "NonTrainable",
    "Normal",
    "Objective",
    "OneHot",
    "Optimizer",
    "ParticlePosterior",
    "Pathwise",
    "PeerError",
    "Plate",
    "PlateError",
    "Plated",
    "Poisson",
    "Posterior",
    "RandomState",
    "Ranking",
    "Record",
    "ReinMax",
    "Reuse",
    "Score",
    "Standardized",
    "State",
    "StateError",
    "StateVar",
    "StraightThrough",
    "Subset",
    "SumAndSample",
    "Term",
    "TrainRef",
    "TrainVar",
    "Trainer",
    "Transition",
    "TruncatedBackprop",
    "TruncatedES",
    "UnorderedSet",
    "Unroll",
    "UnrollCarry",
    "UnrollMethod",
    "VarCollection",
    "Variable",
    "WithoutReplacement",
    "adapt",
    "average",
    "best_of",
    "binary_cross_entropy",
    "blackbox",
    "box",
    "check",
    "compare",
    "cond",
    "cost",
    "create_path_filters",
    "cross_entropy",
    "deterministic",
    "digits",
    "end_episode",
    "expectation",
    "extend",
    "feature_matching",
    "functional",
    "gather",
    "generate",
    "grad",
    "hinge_discriminator_loss",
    "hinge_generator_loss",
    "initial_values",
    "iwae",
    "jit",
    "key",
    "kl_divergence",
    "kl_penalty",
    "l1_loss",
    "l2_loss",
    "least_squares_discriminator_loss",
    "least_squares_generator_loss",
    "lm",
    "load",
    "marginalize",
    "metric",
    "minimax_discriminator_loss",
    "minimax_generator_loss",
    "nn",
    "non_saturating_generator_loss",
    "observe",
    "parallel",
    "perturb",
    "plate",
    "posterior",
    "record",
    "replay",
    "run",
    "sample",
    "sample_and_log_prob",
    "save",
    "scan",
    "scope",
    "seed",
    "state",
    "switch",
    "term",
    "trace",
    "update",
    "use_values",
    "use_variables",
    "value_and_grad",
    "vmap",
    "while_loop",
]

_pickles.install(_public.publish(_sys.modules[__name__], nn, extend, lm))
