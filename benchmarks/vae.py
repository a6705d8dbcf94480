"""A VAE with 200 Bernoulli latents on a batch of 100 images, with leave-one-out over four samples."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import gradice as gd
from benchmarks.steps import check_same_gradient, init_mlp, make_gradice_step, make_plain_step, mlp, score_surrogate

K, BATCH, LATENTS, PIXELS = 4, 100, 200, 784
net = functools.partial(mlp, activation=functools.partial(jax.nn.leaky_relu, negative_slope=0.3))


def inputs():
    params = {"encoder": init_mlp([PIXELS, 200, 200, LATENTS], 0), "decoder": init_mlp([LATENTS, 200, 200, PIXELS], 1)}
    return params, jnp.asarray((np.random.default_rng(2).random((BATCH, PIXELS)) < 0.13).astype("float32"))


def program(params, images):
    with gd.plate("data", images) as x:
        q = gd.Bernoulli(logits=net(params["encoder"], x))
        z = gd.sample("z", q, gd.Score(k=K))
        gd.cost("reconstruction", -gd.Bernoulli(logits=net(params["decoder"], z)).log_prob(x).sum())
        gd.cost("kl", q.kl(gd.Bernoulli(logits=0.0)).sum())
    return z


def plain_loss(params, images, key=None, z=None):
    logits = net(params["encoder"], images)
    p, softplus = jax.nn.sigmoid(logits), jax.nn.softplus(logits)
    if z is None:
        z = (jax.random.uniform(key, (BATCH, K, LATENTS)) < p[:, None]).astype(float)
    pixels = net(params["decoder"], z.reshape(-1, LATENTS)).reshape(BATCH, K, PIXELS)
    reconstruction = (jax.nn.softplus(pixels) - images[:, None] * pixels).sum(-1)
    log_q = (z * logits[:, None]).sum(-1) - softplus.sum(-1, keepdims=True)
    kl = (p * logits - softplus + np.log(2)).sum(-1)
    return score_surrogate(reconstruction, log_q, axis=1).mean() + kl.mean()


def check():
    check_same_gradient(program, lambda params, images, z: plain_loss(params, images, z=z), *inputs())


WORKLOADS = {
    "plain": lambda: make_plain_step(plain_loss, *inputs()),
    "gradice": lambda: make_gradice_step(program, *inputs()),
}
