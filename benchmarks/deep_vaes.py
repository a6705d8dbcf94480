"""Two more VAEs for MNIST: one with 20 categorical latents of 10 classes, and one with two layers of 200 coins."""

import jax.numpy as jnp

import gradice as gd
from benchmarks.steps import init_mlp
from benchmarks.vae import LATENTS, PIXELS, net

VARIABLES, CLASSES = 20, 10


def categorical_weights():
    return {"encoder": init_mlp([PIXELS, 200, 200, LATENTS], 0), "decoder": init_mlp([LATENTS, 200, 200, PIXELS], 1)}


def categorical(params, images, estimator):
    with gd.plate("data", images.astype(float)) as x:
        q = gd.OneHot(logits=net(params["encoder"], x).reshape(VARIABLES, CLASSES))
        z = gd.sample("z", q, estimator)
        gd.cost("reconstruction", -gd.Bernoulli(logits=net(params["decoder"], z.ravel())).log_prob(x).sum())
        gd.cost("kl", q.kl(gd.OneHot(logits=jnp.zeros(CLASSES))).sum())


def two_layers_weights():
    ends = [(PIXELS, LATENTS), (LATENTS, LATENTS), (LATENTS, LATENTS), (LATENTS, PIXELS)]
    return [init_mlp([inputs, 200, outputs], seed) for seed, (inputs, outputs) in enumerate(ends)]


def two_layers(params, images, estimator):
    up_1, up_2, down_2, down_1 = params
    with gd.plate("data", images.astype(float)) as x:
        q_1 = gd.Bernoulli(logits=net(up_1, x))
        z_1 = gd.sample("z_1", q_1, estimator)
        q_2 = gd.Bernoulli(logits=net(up_2, z_1))
        z_2 = gd.sample("z_2", q_2, estimator)
        gd.cost("reconstruction", -gd.Bernoulli(logits=net(down_1, z_1)).log_prob(x).sum())
        gd.cost("first layer", -q_1.entropy().sum() - gd.Bernoulli(logits=net(down_2, z_2)).log_prob(z_1).sum())
        gd.cost("second layer", q_2.kl(gd.Bernoulli(logits=0.0)).sum())


VAES = {"categorical VAE": (categorical, categorical_weights), "two-layer VAE": (two_layers, two_layers_weights)}
