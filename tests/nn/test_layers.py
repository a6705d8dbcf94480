import itertools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit

import gradice as gd
from gradice import nn

KEY = jax.random.key(0)


def sample_normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def unset(key, shape, dtype):
    """An initialiser that compiles nothing."""
    return np.zeros(shape, dtype)


def randomize_weights(layer):
    """Gives every weight, and every bias, a value that a wrong formula would reveal. Returns them by path."""
    variables = layer.vars().subset(gd.TrainVar)
    variables.assign([sample_normal(*variable.shape, seed=seed + 1) for seed, variable in enumerate(variables)])
    return {name: np.asarray(variable.value, float) for name, variable in variables.items()}


def assert_close(actual, expected):
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


def call_layer(layer, *args):
    return jax.jit(lambda layer, *args: layer(*args))(layer, *args)


def test_linear():
    layer = nn.Linear(3, 2, init=unset)
    p, x = randomize_weights(layer), sample_normal(4, 5, 3)
    assert_close(call_layer(layer, x), np.einsum("abi,io->abo", x, p["weight"]) + p["bias"])
    assert_close(layer([1, 0, 0]), p["weight"][0] + p["bias"])
    assert list(nn.Linear(3, 2, use_bias=False, init=unset).vars().keys()) == ["weight"]


def test_mlp_and_sequential():
    mlp = nn.MLP([3, 4, 2], jnp.tanh, init=unset)
    p, x = randomize_weights(mlp), sample_normal(3)
    hidden = np.tanh(x @ p["layers.0.weight"] + p["layers.0.bias"])
    expected = hidden @ p["layers.1.weight"] + p["layers.1.bias"]
    assert_close(call_layer(mlp, x), expected)
    chain = nn.Sequential(mlp.layers[0], jnp.tanh, mlp.layers[1])
    assert_close(call_layer(chain, x), expected)
    assert_close(call_layer(chain[:2], x), hidden)
    assert len(chain) == 3 and chain[2] is mlp.layers[1] and list(chain)[1] is jnp.tanh
    assert "layers.2.bias" in nn.Sequential(list(chain)).vars()


def test_embed_gives_nan_outside_the_table():
    layer = nn.Embed(4, 3, init=unset)
    table, rows = randomize_weights(layer)["weight"], call_layer(layer, np.array([[3, 0], [4, -1]]))
    assert_close(rows[0], table[[3, 0]])
    assert np.isnan(rows[1]).all()


def test_gru_cell():
    cell = nn.GRUCell(3, 2, init=unset)
    p, x, h = randomize_weights(cell), sample_normal(5, 3), sample_normal(5, 2, seed=9)
    w, u, b = (np.split(p[name], 3, -1) for name in ("input_weight", "hidden_weight", "bias"))
    r, z = (expit(x @ w[i] + h @ u[i] + b[i]) for i in range(2))
    n = np.tanh(x @ w[2] + b[2] + r * (h @ u[2] + p["hidden_bias"]))
    assert_close(call_layer(cell, x, h), n + z * (h - n))


def test_layer_norm():
    layer = nn.LayerNorm(3, eps=0.1)
    p, x = randomize_weights(layer), sample_normal(4, 3)
    expected = np.stack([(row - row.mean()) / np.sqrt(row.var() + 0.1) for row in x])
    assert_close(call_layer(layer, x), expected * p["weight"] + p["bias"])


def links(windows, length, kernel, stride, dilation, before):
    """Each window, kernel offset and position in the image that a convolution connects."""
    for window, offset in itertools.product(np.ndindex(*windows), np.ndindex(*kernel)):
        position = np.multiply(window, stride) + np.multiply(offset, dilation) - before
        if np.all((position >= 0) & (position < length)):
            yield window, offset, tuple(position)


def ungrouped(weight, groups):
    """The block-diagonal weight that a grouped one stands for."""
    blocks = np.split(weight, groups, -1)
    return np.block([[block * (i == j) for j, block in enumerate(blocks)] for i in range(groups)])


# The settings, and worked out by hand: the image's size, the number of windows, and the zeros before the image.
GEOMETRIES = [
    ({"kernel_size": (3, 2)}, (4, 5), (4, 5), (1, 0)),
    ({"kernel_size": (4, 3), "stride": 2}, (6, 4), (3, 2), (1, 0)),
    ({"kernel_size": (2,), "stride": 3}, (9,), (3,), (0,)),
    ({"kernel_size": (3,), "dilation": 2, "stride": 2, "groups": 2}, (8,), (4,), (1,)),
    ({"kernel_size": (3,), "stride": 2, "padding": "VALID"}, (7,), (3,), (0,)),
    ({"kernel_size": (2, 3, 1), "padding": [(1, 0), 1, 0], "dilation": (1, 2, 1)}, (3, 5, 2), (3, 3, 2), (1, 1, 0)),
]


@pytest.mark.parametrize(("settings", "image", "windows", "before"), GEOMETRIES)
@pytest.mark.parametrize("transposed", [False, True])
def test_convolutions_match_a_loop(settings, image, windows, before, transposed):
    layer = (nn.ConvTranspose if transposed else nn.Conv)(4, 6, init=unset, **settings)
    p = randomize_weights(layer)
    weight = ungrouped(p["weight"], layer.groups)
    source, target = (windows, image) if transposed else (image, windows)
    x, expected = sample_normal(*source, 4), np.zeros((*target, 6)) + p["bias"]
    for window, offset, position in links(windows, image, layer.kernel_size, layer.stride, layer.dilation, before):
        start, end = (window, position) if transposed else (position, window)
        expected[end] += x[start] @ weight[offset]
    assert_close(call_layer(layer, x), expected)


def test_convolutions_take_batch_axes_and_integer_pixels():
    layer = nn.Conv(1, 2, (3,), init=unset)
    randomize_weights(layer)
    x = np.arange(30, dtype=np.uint8).reshape(2, 3, 5, 1)
    assert_close(call_layer(layer, x)[1, 2], call_layer(layer, x[1, 2].astype(np.float32)))


def test_dropout_preserves_the_mean_and_stops_in_eval():
    layer, x = nn.Dropout(0.25), np.full(20_000, 3, np.float32)
    gd.seed(0)
    first, second = np.asarray(layer(x)), np.asarray(layer(x))
    assert set(first) == {0, 4} and abs((first == 0).mean() - 0.25) < 4.5 * np.sqrt(0.25 * 0.75 / x.size)
    assert (first != second).any() and not layer.vars()
    np.testing.assert_array_equal(layer(x, key=KEY), layer(x, key=KEY))
    layer.eval()
    np.testing.assert_array_equal(layer(x), x)


def test_dropout_has_a_mask_for_each_row():
    layer, x = nn.Dropout(0.5), np.ones((3, 64), np.float32)

    def program(x):
        with gd.plate("data", x) as row:
            return layer(row)

    for rows in (gd.jit(gd.vmap(layer))(x), jax.jit(gd.run(program))(x, key=KEY)):
        assert len(np.unique(rows, axis=0)) == 3


def test_weights_follow_the_key_or_the_seed_and_are_scaled_by_fan_in():
    def weight(**key):
        return np.asarray(nn.Linear(400, 50, **key).weight.value)

    gd.seed(1)
    first, second = weight(), weight()
    gd.seed(1)
    assert (weight() == first).all() and (first != second).any()
    assert (weight(key=KEY) == weight(key=jax.random.PRNGKey(0))).all()
    assert first.std() == pytest.approx(400**-0.5, rel=0.03)


def make_all_layers(key, **dtype):
    return nn.Sequential(
        nn.Embed(5, 2, key=key, **dtype),
        nn.Conv(2, 2, (1,), key=key, **dtype),
        nn.ConvTranspose(2, 2, (1,), key=key, **dtype),
        nn.BatchNorm(2, **dtype),
        nn.LayerNorm(2, **dtype),
        nn.MLP([2, 2, 2], key=key, **dtype),
    )


def test_every_weight_can_be_drawn_again_and_pickled():
    model = make_all_layers(KEY)
    mlp = model[-1]
    assert (mlp.layers[0].weight.value != mlp.layers[1].weight.value).all()
    model.cell = nn.GRUCell(2, 2, key=KEY)
    copied = pickle.loads(pickle.dumps(model))
    fresh, old = gd.FlatState(gd.initial_values(copied, jax.random.key(1))), gd.state(model, gd.TrainVar).flat_state()
    assert fresh.paths == old.paths
    for path in old:
        constant = path.endswith("bias") or path.startswith(("layers.3", "layers.4"))
        assert np.array_equal(fresh[path], old[path]) == constant


@pytest.mark.parametrize(("settings", "expected"), [({"dtype": jnp.bfloat16}, jnp.bfloat16), ({}, jnp.float64)])
def test_dtypes(x64, settings, expected):
    def run(key):
        model = make_all_layers(key, **settings)
        return model(np.arange(3)), model[3].running_var.value

    output, statistics = jax.eval_shape(run, KEY)
    assert (output.dtype, statistics.dtype) == (expected, jnp.promote_types(expected, jnp.float32))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: nn.Linear(0, 2), "in_features"),
        (lambda: nn.Linear(2, 2, key=0), "random key"),
        (lambda: nn.Linear(2, 2, dtype=int), "floating"),
        (lambda: nn.Linear(2, 2, init=0.1), "initialiser"),
        (lambda: nn.Linear(3, 2, init=unset)(np.ones((3, 2))), r"\(\.\.\., 3\), not \(3, 2\)"),
        (lambda: nn.Linear(3, 2, init=unset)("x"), "takes an array"),
        (lambda: nn.Embed(3, 2, init=unset)(np.ones(3)), "one-hot"),
        (lambda: nn.MLP(3, 2), "list of two or more"),
        (lambda: nn.MLP([3, 2], "relu"), "activation"),
        (lambda: nn.Sequential(nn.Dropout), "Layer 0"),
        (lambda: nn.GRUCell(3, 2, init=unset)(np.ones(3), np.ones(3)), "hidden state"),
        (lambda: nn.Conv(1, 1, 3), r"\(3, 3\) for images"),
        (lambda: nn.Conv(1, 1, (3, 3), stride=(1,)), "stride"),
        (lambda: nn.Conv(1, 1, (3,), padding="full"), "padding"),
        (lambda: nn.Conv(3, 4, (3,), groups=2), "divide"),
        (lambda: nn.Conv(1, 1, (3, 3), init=unset)(np.ones((4, 1))), "size, size, 1"),
        (lambda: nn.Conv(1, 1, (3,), padding=0, init=unset)(np.ones((2, 1))), "too small"),
        (lambda: nn.GRUCell(1, 1, init=unset)(np.ones((2, 1)), np.ones((3, 1))), "batches of GRUCell"),
        (lambda: nn.Dropout(1.0), "rate"),
        (lambda: nn.LayerNorm(2, eps=-1.0), "eps"),
        (lambda: nn.BatchNorm(2, momentum=-0.1), "momentum"),
        (lambda: nn.BatchNorm(2)(np.ones(2)), "two or more"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(gd.ArgumentError, match=message):
        mistake()
