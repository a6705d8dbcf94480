"""Small trainers that several test files share."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gradice as gd
from gradice.core.transfer import to_host
from gradice.variables.objects.children import Borrowed
from gradice.variables.staging.scopes import Transaction

ROWS = np.arange(10, dtype=np.float32)
POINTS = np.sin(np.arange(75, dtype=np.float32)).reshape(25, 3)


class BernoulliModel(gd.Module):
    """Has each kind of state: weights, an estimator's average, a random stream and a counter."""

    def __init__(self):
        self.logits = gd.TrainVar(np.zeros(3, np.float32))
        self.estimator = gd.Score(k=1, baseline=gd.MovingAverage(0.5))
        self.noise = gd.RandomState(1)
        self.visits = gd.StateVar(np.int32(0))


def bernoulli_program(model, batch):
    model.visits += 1
    shift = 0.1 * jax.random.uniform(model.noise.next_key())
    with gd.plate("data", batch) as x:
        z = gd.sample("z", gd.Bernoulli(logits=model.logits.value + x), model.estimator)
        gd.cost("error", jnp.sum((z - x - shift) ** 2))


def make_bernoulli_trainer(**options):
    return gd.Trainer(bernoulli_program, BernoulliModel(), optax.adam(0.05), **options)


class WideModel(gd.Module):
    """Has a frozen layer, and arrays that four devices can shard along either axis or along none."""

    def __init__(self, seed=0):
        random = np.random.default_rng(seed)
        first, self.hidden, self.last = (Layer(random, *shape) for shape in [(3, 64), (64, 64), (64, 3)])
        self.frozen = Borrowed([first])

    def __call__(self, x):
        return self.last(jnp.tanh(self.hidden(jnp.tanh(self.frozen[0](x)))))


class Layer(gd.Module):
    def __init__(self, random, inputs, outputs):
        self.weight = gd.TrainVar(np.float32(random.normal(size=(inputs, outputs)) / inputs**0.5))
        self.bias = gd.TrainVar(np.zeros(outputs, np.float32))

    def __call__(self, x):
        return x @ self.weight.value + self.bias.value


def wide_program(model, batch):
    with gd.plate("data", batch) as x:
        z = gd.sample("z", gd.Bernoulli(logits=model(x)), gd.Score(k=2))
        gd.cost("error", jnp.sum((z - x) ** 2))


def graded(model, batch):
    with gd.plate("data", batch) as x:
        z = gd.sample("z", gd.Bernoulli(logits=model(x)), gd.Score(k=2))
        gd.cost("grade", gd.blackbox(lambda z, x: np.abs(z - x).sum())(z, x))


def make_wide_trainer(program=wide_program, optimizer=None, **options):
    # With its usual eps, Adam makes a whole step of a gradient that is only rounding error.
    return gd.Trainer(program, WideModel(), optimizer or optax.adam(0.01, eps=1e-3), **options)


def assert_close(trainer, other):
    """The two have the same history, weights and optimiser's state, but for rounding."""
    assert list(trainer.history) == list(other.history)
    for name, values in trainer.history.items():
        np.testing.assert_allclose(values, other.history[name], rtol=1e-4, atol=1e-6, err_msg=name)
    for name, variable in trainer._setup.state.items():
        expected = to_host(other._setup.state[name].value)
        np.testing.assert_allclose(to_host(variable.value), expected, rtol=1e-4, atol=1e-5, err_msg=name)


def discontinuous_program(model, batch):
    """Its cost is discontinuous at 0, and also has a smooth dependency path."""
    with gd.plate("data", batch) as shift:
        x = gd.sample("x", gd.Normal(model["mean"] + shift, 1.0))
        gd.cost("step", jnp.where(x > 0, x + 1, x))


def make_sum_trainer(size=(), **options):
    """Halves a total and adds each batch's mean, so the result depends on the whole order. It is quick to compile."""
    total = gd.StateVar(np.zeros(size, np.float32))

    def step(batch, context):
        total.assign(total.value / 2 + batch.mean())
        return {"loss": total.value.mean(), "first": batch[0], "rows": context.global_batch_size}

    def evaluate(batch, context):
        return {"loss": jnp.abs(context.step - batch).mean()}

    return gd.Trainer.from_step(step, {"total": total}, evaluate=evaluate, **options)


def get_weights(trainer):
    """Every variable of the model, as bytes."""
    return {name: get_raw_data(value) for name, value in gd.state(trainer.model).flat_state().items()}


def get_raw_data(value):
    is_key = jnp.issubdtype(value.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(value) if is_key else value).tobytes()


def read_contents(run_directory):
    return {path.name: (path.read_bytes(), path.stat().st_mtime_ns) for path in run_directory.iterdir()}


def get_compiled_text(trainer, batch=None):
    """The optimised HLO of the trainer's loop."""
    loop, rows = trainer._setup.update, 0 if batch is None else len(batch)
    variables = list(trainer._setup.state.values())

    def run(values, batches, span):
        with Transaction(dict(zip(variables, values, strict=True))) as scope:
            return loop._run(batches, span, rows, 1), [scope.values[variable] for variable in variables]

    arguments = [v.value for v in variables], None if batch is None else batch[None], np.zeros(4, np.int32)
    return jax.jit(run, donate_argnums=0).lower(*arguments).compile().as_text()
