"""Eight Bernoulli logits and a quadratic cost, with leave-one-out over four samples: nearly all overhead."""

import jax
import jax.numpy as jnp
import numpy as np

import gradice as gd
from benchmarks.steps import check_same_gradient, make_gradice_step, make_plain_step, score_surrogate

K = 4


def inputs():
    return jnp.asarray(np.zeros(8, "float32")), jnp.asarray(np.linspace(0, 1, 8, dtype="float32"))


def program(logits, target):
    z = gd.sample("z", gd.Bernoulli(logits=logits), gd.Score(k=K))
    gd.cost("error", jnp.square(z - target).sum())
    return z


def plain_loss(logits, target, key=None, z=None):
    if z is None:
        z = jax.random.bernoulli(key, jax.nn.sigmoid(logits), (K, 8)).astype(float)
    log_p = (z * logits - jax.nn.softplus(logits)).sum(-1)
    return score_surrogate(jnp.square(z - target).sum(-1), log_p, axis=0).mean()


def check():
    check_same_gradient(program, lambda logits, target, z: plain_loss(logits, target, z=z), *inputs())


WORKLOADS = {
    "plain": lambda: make_plain_step(plain_loss, *inputs()),
    "gradice": lambda: make_gradice_step(program, *inputs()),
}
