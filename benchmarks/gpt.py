"""A policy gradient through sampled text: python -m benchmarks.gpt

The model is a GPT-2 with 2 layers of width 128 and 512 tokens, on 4 prompts. The baseline is an expert's RLOO in plain
JAX. It reads each prompt once to fill a cache, samples from that with no derivative, and then scores each prompt and
answer in one pass, with the head on the answer alone. Both are first checked to give one gradient on the same tokens.
"""

import argparse
import functools
import time

import jax
import jax.numpy as jnp
import numpy as np

import gradice as gd
from benchmarks.tables import format_duration, print_row, print_table
from benchmarks.timing import time_paired

LAYERS, WIDTH, HEADS, VOCABULARY, PROMPTS = 2, 128, 4, 512, 4
SIZES = [(8, 128, 4), (8, 512, 4), (256, 32, 8)]  # the prompt's length, new tokens, and samples


def make_initial_weights(context):
    rng = np.random.default_rng(0)

    def matrix(rows, columns, scale=None):
        return jnp.asarray(rng.normal(0, scale or rows**-0.5, (rows, columns)), jnp.float32)

    def dense(rows, columns):
        return matrix(rows, columns), jnp.zeros(columns)

    def layer():
        sizes = {"qkv": (WIDTH, 3 * WIDTH), "out": (WIDTH, WIDTH), "up": (WIDTH, 4 * WIDTH), "down": (4 * WIDTH, WIDTH)}
        return {name: dense(*size) for name, size in sizes.items()} | {"norms": [norm(), norm()]}

    def norm():
        return jnp.ones(WIDTH), jnp.zeros(WIDTH)

    embeddings = {"tokens": matrix(VOCABULARY, WIDTH, 0.1), "positions": matrix(context, WIDTH, 0.1)}
    return {**embeddings, "layers": [layer() for _ in range(LAYERS)], "norm": norm()}


def affine(x, weights):
    return x @ weights[0] + weights[1]


def normalize(x, weights):
    return jax.nn.standardize(x) * weights[0] + weights[1]


class GPT:
    """A decoder. With no state, `features` reads a whole sequence and keeps no cache."""

    def __init__(self, weights):
        self.weights = weights

    def start(self, capacity):
        empty = jnp.zeros((HEADS, capacity, WIDTH // HEADS))
        return 0, [(empty, empty)] * LAYERS

    def features(self, state, tokens, mask=None):
        used, caches = state or (0, [None] * LAYERS)
        places, written = used + jnp.arange(len(tokens)), []
        x = self.weights["tokens"][tokens] + jax.lax.dynamic_slice_in_dim(self.weights["positions"], used, len(tokens))
        for layer, cache in zip(self.weights["layers"], caches, strict=True):
            projected = affine(normalize(x, layer["norms"][0]), layer["qkv"])
            q, k, v = (part.reshape(len(x), HEADS, -1).swapaxes(0, 1) for part in jnp.split(projected, 3, -1))
            if cache is not None:
                k, v = (jax.lax.dynamic_update_slice_in_dim(*pair, used, 1) for pair in zip(cache, (k, v), strict=True))
                written.append((k, v))
            scores = jnp.einsum("hqd,hkd->hqk", q, k) * (WIDTH // HEADS) ** -0.5
            attention = jax.nn.softmax(jnp.where(jnp.arange(k.shape[1]) <= places[:, None], scores, -1e30))
            x += affine(jnp.einsum("hqk,hkd->qhd", attention, v).reshape(x.shape), layer["out"])
            x += affine(jax.nn.gelu(affine(normalize(x, layer["norms"][1]), layer["up"])), layer["down"])
        return x, (used + len(tokens), written)

    def head(self, features):
        return normalize(features, self.weights["norm"]) @ self.weights["tokens"].T

    def extend(self, state, tokens, mask=None):
        features, state = self.features(state, tokens)
        return self.head(features), state


def compute_cost(tokens):
    return jnp.mean(tokens % 7 == 0)


def program(weights, prompts, *, length, k):
    with gd.plate("prompts", prompts) as prompt:
        y = gd.generate("answer", GPT(weights), prompt, length, gd.Score(k=k))
        gd.cost("cost", compute_cost(y.tokens))
        return y.tokens


def expert_samples(weights, prompts, key, length, k):
    """Tokens of shape `(prompts, k, length)`."""
    model = GPT(weights)

    def read(prompt):
        features, (_, caches) = model.features(model.start(len(prompt) + length - 1), prompt)
        return model.head(features[-1]), caches

    def step(carry, x):
        (tokens, caches), (used, key) = carry, x
        logits, (_, caches) = jax.vmap(lambda cache, token: model.extend((used, cache), token[None]))(caches, tokens)
        tokens = jax.random.categorical(key, logits[:, 0])
        return (tokens, caches), tokens

    logits, caches = jax.tree.map(lambda x: jnp.repeat(x, k, 0), jax.vmap(read)(prompts))
    keys = jax.random.split(key, length)
    first = jax.random.categorical(keys[0], logits)
    _, rest = jax.lax.scan(step, (first, caches), (prompts.shape[1] + jnp.arange(length - 1), keys[1:]))
    return jnp.concatenate([first[None], rest]).T.reshape(len(prompts), k, length)


def expert_surrogate(weights, prompts, answers):
    model, (_, k, length) = GPT(weights), answers.shape

    def log_prob(prompt, answer):
        features, _ = model.features(None, jnp.concatenate([prompt, answer[:-1]]))
        return jnp.take_along_axis(jax.nn.log_softmax(model.head(features[-length:])), answer[:, None], 1).sum()

    costs = jax.vmap(jax.vmap(compute_cost))(answers)
    advantages = (costs - costs.mean(1, keepdims=True)) * k / (k - 1)
    return jnp.mean(advantages.ravel() * jax.vmap(log_prob)(jnp.repeat(prompts, k, 0), answers.reshape(-1, length)))


def make_contenders(prompt_length, length, k):
    """The arguments, and the expert's step and ours. Each returns the gradient and its tokens."""
    weights = make_initial_weights(prompt_length + length)
    prompts = jnp.asarray(np.random.default_rng(1).integers(VOCABULARY, size=(PROMPTS, prompt_length)))
    loss = gd.expectation(functools.partial(program, length=length, k=k), has_aux=True)

    def expert(weights, prompts, key):
        answers = expert_samples(weights, prompts, key, length, k)
        return jax.grad(expert_surrogate)(weights, prompts, answers), answers

    def ours(weights, prompts, key):
        gradient, aux = jax.grad(loss, has_aux=True)(weights, prompts, key=key)
        return gradient, aux.output.array

    return (weights, prompts, jax.random.key(0)), expert, ours


def check(arguments, ours):
    gradient, answers = ours(*arguments)
    expected = jax.jit(jax.grad(expert_surrogate))(*arguments[:2], answers)
    scale = max(float(jnp.abs(leaf).max()) for leaf in jax.tree.leaves(expected))
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=0, atol=1e-3 * scale), gradient, expected)


def report(options):
    columns = "Expert", "gradice", "× expert"
    print_table("Generating a sequence", "Prompt, new tokens, k", *columns, *columns, "Compiling gradice")
    for size in SIZES:
        arguments, expert, ours = make_contenders(*size)
        steps = {"expert": jax.jit(expert).lower(*arguments).compile()}
        start = time.perf_counter()
        steps["ours"] = jax.jit(ours).lower(*arguments).compile()
        compiling = time.perf_counter() - start
        check(arguments, steps["ours"])
        memory = [step.memory_analysis().temp_size_in_bytes for step in steps.values()]
        calls = {name: functools.partial(step, *arguments) for name, step in steps.items()}
        theirs, own = time_paired(calls, rounds=min(options.rounds, 5 if size[1] > 128 else 11)).values()
        print_row(
            ", ".join(map(str, size)),
            *(format_duration(theirs.seconds), format_duration(own.seconds), f"{own.ratio:.2f}"),
            *(*(f"{size / 1e6:,.0f} MB" for size in memory), f"{memory[1] / memory[0]:.2f}"),
            f"{compiling:.1f} s",
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=11, help="the most turns for each contender")
    report(parser.parse_args())


if __name__ == "__main__":
    main()
