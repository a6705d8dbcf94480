"""The cost of calling a compiled step, by the number of arrays in the model: python -m benchmarks.state

One step is the gradient and an Adam update of a width-8 MLP, so small that the call is most of the time. Nobody
donates buffers.
"""

import argparse
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gradice as gd
from benchmarks.tables import format_duration, print_row, print_table
from benchmarks.timing import Step, time_paired

WIDTH = 8
SIZES = (10, 100, 1000)
ADAM = optax.adam(1e-3)


def make_initial_layers(arrays):
    random = np.random.default_rng(0)
    weights = [np.linalg.qr(random.normal(size=(WIDTH, WIDTH)))[0] for _ in range(arrays // 2)]
    return [(jnp.asarray(weight, jnp.float32), jnp.zeros(WIDTH)) for weight in weights]


def loss(layers, x):
    for weight, bias in layers:
        x = jnp.tanh(x @ weight + bias)
    return jnp.mean((x - 0.5) ** 2)


def plain_jax(layers, x) -> Step:
    def by_name(params):
        return loss([(params[f"weight{i}"], params[f"bias{i}"]) for i in range(len(layers))], x)

    @jax.jit
    def update(params, state):
        value, grads = jax.value_and_grad(by_name)(params)
        updates, state = ADAM.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    params = {
        f"{name}{i}": a for i, layer in enumerate(layers) for name, a in zip(("weight", "bias"), layer, strict=True)
    }
    state = ADAM.init(params)

    def step():
        nonlocal params, state
        params, state, value = update(params, state)
        return value

    return step


def gradice(layers, x) -> Step:
    class Layer(gd.Module):
        def __init__(self, weight, bias):
            self.weight, self.bias = gd.TrainVar(weight), gd.TrainVar(bias)

    class Model(gd.Module):
        def __init__(self):
            self.layers = [Layer(*layer) for layer in layers]

    @gd.jit
    def update(model, optimizer):
        value, grads = gd.value_and_grad(lambda m: loss([(i.weight.value, i.bias.value) for i in m.layers], x))(model)
        optimizer.update(grads)
        return value

    model = Model()
    optimizer = gd.Optimizer(model, ADAM)
    return lambda: update(model, optimizer)


def flax_nnx(layers, x, *, partial) -> Step:
    from flax import nnx

    class Layer(nnx.Module):
        def __init__(self, weight, bias):
            self.weight, self.bias = nnx.Param(weight), nnx.Param(bias)

    class Model(nnx.Module):
        def __init__(self):
            self.layers = nnx.List(Layer(*layer) for layer in layers)

    def update(model, optimizer):
        value, grads = nnx.value_and_grad(lambda m: loss([(i.weight[...], i.bias[...]) for i in m.layers], x))(model)
        optimizer.update(model, grads)
        return value

    model = Model()
    optimizer = nnx.Optimizer(model, ADAM, wrt=nnx.Param)
    if partial:
        return nnx.jit_partial(update, model, optimizer, graph=False)
    return functools.partial(nnx.jit(update), model, optimizer)


def equinox(layers, x) -> Step:
    import equinox as eqx

    class Layer(eqx.Module):
        weight: jax.Array
        bias: jax.Array

    class Model(eqx.Module):
        layers: list

    @eqx.filter_jit
    def update(model, state):
        value, grads = eqx.filter_value_and_grad(lambda m: loss([(i.weight, i.bias) for i in m.layers], x))(model)
        updates, state = ADAM.update(grads, state, model)
        return eqx.apply_updates(model, updates), state, value

    model = Model([Layer(*layer) for layer in layers])
    state = ADAM.init(model)

    def step():
        nonlocal model, state
        model, state, value = update(model, state)
        return value

    return step


PEERS = {
    "nnx.jit": functools.partial(flax_nnx, partial=False),
    "nnx.jit_partial": functools.partial(flax_nnx, partial=True),
    "equinox.filter_jit": equinox,
}


def make_contenders(arrays: int, *, peers: bool = True) -> dict[str, Step]:
    """The step of each library that is installed, the baseline first. Each returns the loss before its update."""
    layers, x = make_initial_layers(arrays), jnp.linspace(-1, 1, WIDTH)
    steps = {"jax.jit": plain_jax(layers, x), "gd.jit": gradice(layers, x)}
    for name, make in PEERS.items() if peers else ():
        try:
            steps[name] = make(layers, x)
        except ImportError:
            continue
    return steps


def check_agreement(steps):
    """The losses of the first three steps agree only if the gradients and the updates do."""
    losses = {name: [float(step()) for _ in range(3)] for name, step in steps.items()}
    for name, own in losses.items():
        np.testing.assert_allclose(own, losses["jax.jit"], rtol=1e-3, err_msg=name)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arrays", type=int, nargs="+", default=SIZES, help="the sizes of model to time")
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--no-peers", action="store_true", help="time only jax.jit and gd.jit")
    options = parser.parse_args()
    print_table("Call overhead", "Arrays", "Contender", "Step", "× jax.jit")
    for arrays in options.arrays:
        steps = make_contenders(arrays, peers=not options.no_peers)
        check_agreement(steps)
        for name, timing in time_paired(steps, rounds=options.rounds).items():
            print_row(f"{arrays:,}", name, format_duration(timing.seconds), f"{timing.ratio:.2f}")
        for name in PEERS.keys() - steps.keys():
            print_row(f"{arrays:,}", name, "skipped", "")


if __name__ == "__main__":
    main()
