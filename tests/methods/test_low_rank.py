"""`gd.perturb(rank=)`: the estimator, and the rewrite that never builds a member's weights."""

import equinox as eqx
import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

import gradice as gd
from gradice.core.tracing.loops import decompose_scan
from tests.statistics import assert_unbiased
from tests.unroll.populations import KEY, assert_same, estimate, estimate_and_notes, sample_normal, with_built_weights


def check_rewrite(program, *args, built=(), tolerance=2e-4):
    """The rewritten program equals the one that builds the weights, and itself builds only those named."""
    result, names = estimate_and_notes(program, *args)
    assert names == set(built)
    assert_same(result, with_built_weights(program, *args), tolerance)


@pytest.mark.parametrize("options", [{"rank": 2}, {"chunk": 4}], ids=str)
def test_the_gradient_of_a_quadratic_is_exact_in_expectation(options):
    mixing, sigma = sample_normal(6, 8) + np.eye(6, 8, dtype=np.float32), {"w": 0.5, "b": 0.3}

    def residual(w):
        return mixing @ jnp.append(w["w"].ravel(), w["b"]) - 1

    def program(params):
        gd.cost("c", (residual(gd.perturb("w", params[0], params[1], k=8, **options)) ** 2).sum())

    def smoothed(params):
        w, s = params
        return (
            (residual(w) ** 2).sum()
            + s["w"] ** 2 * (mixing[:, :6] ** 2).sum()
            + s["b"] ** 2 * (mixing[:, 6:] ** 2).sum()
        )

    params = {"w": sample_normal(2, 3), "b": sample_normal(2)}, sigma
    both = jax.value_and_grad(gd.expectation(program))
    assert_unbiased(lambda key: both(params, key=key)[1], jax.grad(smoothed)(params), draws=60_000)


def test_the_members_are_mirrored_steps_of_that_rank_and_the_gradient_follows_the_formula():
    def program(w):
        drawn = gd.perturb("w", w, 0.2, k=6, rank=2)
        gd.cost("c", jnp.sin(drawn).sum())
        return drawn

    w = sample_normal(5, 4)
    *_, members, _, gradient = estimate(program, w)
    steps, costs = (np.asarray(members.array) - w) / 0.2, np.sin(members.array).sum((1, 2))
    np.testing.assert_allclose(steps[:3], -steps[3:], atol=1e-5)
    assert np.linalg.matrix_rank(steps, tol=1e-4).tolist() == [2] * 6
    np.testing.assert_allclose(gradient, np.tensordot(costs[:3] - costs[3:], steps[:3], 1) / (6 * 0.2), atol=1e-4)


def test_products_views_and_look_ups_build_nothing():
    def program(params, x, tokens):
        w = gd.perturb("w", params, 0.3, k=4, rank=2)
        matrix, stack = w["matrix"], w["stack"]
        results = [
            x @ matrix,
            matrix.T @ x,
            matrix @ jnp.tanh(x @ matrix),
            jnp.einsum("ij,ij", matrix, sample_normal(6, 4)),
            jnp.einsum("i,ihd->dh", x, matrix.reshape(6, 2, 2)),
            jnp.einsum("abj,ab->j", matrix.reshape(2, 3, 4), x.reshape(2, 3)),
            x @ matrix.ravel().reshape(6, 4)[None].squeeze(0),
            x[:3] @ lax.stop_gradient(matrix.copy())[::2, 1:],
            [x @ half for half in jnp.split(matrix, [1], axis=1)],
            matrix[tokens],
            matrix[tokens[0]],
            matrix[:, tokens % 4],
            jnp.take(matrix, tokens.reshape(1, 3) + 3, axis=0, fill_value=7.0),
            x[:2] @ lax.dynamic_slice(matrix, (tokens[1], tokens[0]), (2, 3)),
            jnp.einsum("lij,li->lj", stack, sample_normal(3, 6)),
            jnp.einsum("lij,j->il", stack, x),
            x @ stack[tokens[0]] + x @ stack[-1],
            x @ stack[tokens % 3],
            [x @ layer for layer in jnp.unstack(stack)],
            x @ stack.reshape(18, 6).T,
            x @ w["column"],
        ]
        gd.cost("c", sum(jnp.sin(y).sum() for y in jax.tree.leaves(results)))
        return results

    params = {"matrix": sample_normal(6, 4), "stack": sample_normal(3, 6, 6), "column": sample_normal(6, 1)}
    check_rewrite(program, params, sample_normal(6), np.array([1, 5, 2]))


def test_half_precision_weights_are_cast_and_not_built():
    def program(w, x):
        drawn = gd.perturb("w", w, 0.3, k=4, rank=1)
        results = x @ drawn.astype(jnp.float32), x.astype(jnp.bfloat16) @ drawn
        gd.cost("c", results[0].sum())
        return results

    check_rewrite(program, sample_normal(6, 4).astype(jnp.bfloat16), sample_normal(6), tolerance=0.03)


def test_jax_s_own_loops_and_branches_build_nothing():
    def program(params, x):
        w = gd.perturb("w", params, 0.3, k=4, rank=1, wrt=("stack", "shared"))

        def layer(h, weights):
            return jnp.tanh(h @ weights) @ w["shared"], h.sum()

        def shared(h):
            return jnp.tanh(jax.jit(jnp.dot)(h, w["shared"]))

        x = x * w["gain"]
        results = [
            lax.scan(jax.checkpoint(layer), x, w["stack"]),
            lax.scan(layer, x, w["stack"], reverse=True),
            lax.scan(lambda h, row: (h * row, None), x, w["shared"])[0],
            lax.map(lambda weights: x @ weights, w["stack"]),
            lax.fori_loop(0, 3, lambda i, h: shared(h) @ w["stack"][i], x),
            lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, shared(c[1])), (0, lax.stop_gradient(x)))[1],
            lax.cond(x[0] > 0, shared, lambda h: w["shared"] @ h, x),
        ]
        gd.cost("c", sum(jnp.sin(y).sum() for y in jax.tree.leaves(results)))
        return results

    check_rewrite(
        program, {"stack": sample_normal(3, 4, 4), "shared": sample_normal(4, 4), "gain": 1.5}, sample_normal(4)
    )


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(("scanned", "stacked"), [(True, False), (False, True), (True, True)])
def test_the_order_of_a_scan_is_found(reverse, scanned, stacked):
    def loop(c, xs):
        return lax.scan(lambda h, x: (h * c + x if scanned else h * c, h if stacked else None), c, xs, 5, reverse)

    equation = jax.make_jaxpr(loop)(jnp.ones(3), jnp.ones(5) if scanned else None).eqns[-1]
    assert decompose_scan(equation)[1:] == (1, 1, 5, reverse)


class Tied(gd.Module):
    def __init__(self):
        keys = jax.random.split(KEY, 3)
        self.embed, self.cell = gd.nn.Embed(7, 4, key=keys[0]), gd.nn.GRUCell(4, 4, key=keys[1])
        self.layers = gd.TrainVar(sample_normal(2, 4, 4))


@pytest.mark.slow
def test_a_tied_recurrent_model_that_samples_in_gd_scan_and_a_branch():
    def program(model, starts):
        values = gd.perturb("w", model, 0.3, k=4, rank=1)
        with gd.use_values(model, values), gd.plate("data", starts) as start:

            def layer(h, weights):
                gd.cost("size", (h**2).sum())
                return jnp.tanh(h @ weights), None

            def step(carry, _):
                h = model.cell(model.embed(carry[1]), carry[0])
                h = gd.cond(carry[1] > 2, lambda: gd.scan(layer, h, model.layers.value)[0], lambda: h)
                token = gd.sample("token", gd.Categorical(logits=model.embed.weight.value @ h), gd.Score(k=2))
                gd.cost("token value", token)
                return (h, token), token

            return gd.scan(step, (jnp.zeros(4), start), length=3)[1]

    check_rewrite(program, Tied(), np.array([1, 5], np.int32))


class Attention(linen.Module):
    @linen.compact
    def __call__(self, tokens):
        embed = linen.Embed(7, 4)
        return embed.attend(linen.Dense(4)(linen.MultiHeadDotProductAttention(2)(embed(tokens))))


@pytest.mark.slow
def test_equinox_and_flax_models():
    tokens, keys = np.array([1, 5, 2]), jax.random.split(KEY, 3)
    mlp, static = eqx.partition(eqx.nn.MLP(7, 3, 5, 1, key=keys[0]), eqx.is_array)
    graph, state = nnx.split(nnx.Linear(3, 2, rngs=nnx.Rngs(0)))
    shapes = jax.eval_shape(Attention().init, KEY, tokens)
    params = mlp, state, jax.tree.map(lambda like: sample_normal(*like.shape), shapes)

    def program(params, tokens):
        mlp, state, attention = gd.perturb("w", params, 0.3, k=4, rank=1)
        y = nnx.merge(graph, state)(jax.vmap(eqx.combine(mlp, static))(Attention().apply(attention, tokens)))
        gd.cost("c", jnp.sin(y).sum())
        return y

    # Flax keeps these biases as small matrices, of heads by features, and adds them whole.
    biases = [f"2.params.MultiHeadDotProductAttention_0.{name}.bias" for name in ("query", "key", "value")]
    check_rewrite(program, params, tokens, built=biases)


@pytest.mark.slow
def test_a_pretrained_model_that_generates_for_a_black_box(tmp_path):
    from gradice import lm  # the other tests do not need its extra
    from tests.lm import tiny

    judge = gd.blackbox(lambda tokens: np.float32(tokens.sum()))

    def program(model, prompt):
        with gd.use_values(model, gd.perturb("w", model, 0.05, k=4, rank=1)):
            answer = gd.generate("answer", model, prompt, 3, gd.Score(k=2), stop=0)
            gd.cost("reward", -judge(answer.tokens))
            return answer.tokens, answer.log_probs

    check_rewrite(program, lm.load(tiny.write(tmp_path)), np.array([2, 5, 3]))


def test_a_use_that_cannot_be_rewritten_builds_that_one_matrix():
    def program(params, x):
        w = gd.perturb("w", params, 0.3, k=4, rank=1)
        looped = lax.scan(lambda h, _: (h @ jnp.abs(w["in loop"]), None), x, length=2)[0]
        results = x @ w["kept"], w["squared"] ** 2, w["first"] @ w["kept"], x @ w["mixed"].reshape(4, 6), looped
        gd.cost("c", sum(jnp.sin(y).sum() for y in results))
        return results

    params = {name: sample_normal(4, 4, seed=i) for i, name in enumerate(["kept", "squared", "first", "in loop"])}
    args = params | {"mixed": sample_normal(6, 4)}, sample_normal(4)
    check_rewrite(program, *args, built=["squared", "first", "mixed", "in loop"])


def test_explain_names_a_matrix_that_is_built():
    graph = gd.trace(lambda w: gd.cost("c", (gd.perturb("w", w, rank=1)["a"] ** 2).sum()))(
        {"a": sample_normal(4, 3)}, key=KEY
    )
    note = f"note: the weight 'a' (4 × 3) is built for each member, since the `integer_pow` at {__file__}"
    assert note in graph.explain()
    assert not graph["w"].estimator.unbiased


def test_memory_is_far_below_that_of_the_members_weights():
    def program(w, xs):
        drawn = gd.perturb("w", w, k=256, rank=1)
        with gd.plate("data", xs) as x:
            gd.cost("c", (drawn @ jnp.tanh(drawn @ x)).argmax() != 0)

    shapes = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in [(1000, 1000), (2, 1000)])
    compiled = jax.jit(jax.grad(gd.expectation(program))).lower(*shapes, key=KEY).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 0.02 * 256 * 4e6


def test_the_options_change_the_estimator_and_not_the_program():
    def program(w, **options):
        drawn = gd.perturb("w", w, 0.3, k=4, **options)
        gd.cost("c", (drawn**2).sum())
        return drawn

    w, options = sample_normal(3, 2), {"rank": 1, "chunk": 2}
    np.testing.assert_allclose(gd.run(program)(w, key=KEY, **options), gd.run(program)(w, key=KEY), atol=1e-6)
    np.testing.assert_array_equal(gd.run(program, greedy=True)(w, **options), w)
    with pytest.raises(gd.EstimatorError, match="order 1"):
        jax.eval_shape(jax.hessian(lambda w: gd.expectation(program)(w, key=KEY, rank=1)), w)
