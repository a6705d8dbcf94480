"""A network that decides how many layers to run, and pays for each.

It must rotate a point about the origin. One layer can move its answer by at most 1 along each axis, so a far point
needs more layers than a near one. Before each layer it tosses a coin to decide whether to go on. Backpropagation says
nothing about that coin: the estimator weighs what one more layer gains against its price.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gradice as gd
from gradice import nn

MOST_LAYERS, PRICE, EXPLORATION = 8, 0.3, 0.05


class Ponderer(gd.Module):
    def __init__(self):
        self.layer = nn.Linear(4, 2)
        self.gate = nn.Linear(1, 1)

    def __call__(self, point):
        def move(answer):
            return jnp.tanh(self.layer(jnp.concatenate([point, answer]) / 2))

        def wants_more(state):
            size = jax.lax.stop_gradient(jnp.linalg.norm(move(state[0]), keepdims=True))
            coin = gd.Bernoulli(logits=self.gate(4 * size - 2)[0])
            gd.cost("certainty", -coin.entropy(), weight=EXPLORATION)  # or it settles on running every layer
            return gd.sample("more", coin, gd.Score(k=8))

        def think(state):
            gd.cost("compute", PRICE)
            return state[0] + move(state[0]), state[1] + 1

        return gd.while_loop(wants_more, think, (jnp.zeros(2), 0), max_steps=MOST_LAYERS, truncate=True)


def rotate(model, points):
    with gd.plate("data", points) as point:
        answer, depth = model(point)
        error = jnp.square(answer - jnp.array([-point[1], point[0]])).sum()
        gd.cost("error", error)
        return error, depth


def train(steps):
    """The mean squared error on new points, and the mean number of layers for near ones and for far ones."""
    points, test = np.random.default_rng(0).uniform(-5, 5, (2, 2000, 2)).astype("float32")
    gd.seed(0)
    model = Ponderer()
    gd.Trainer(rotate, model, optax.adam(2e-2)).fit(points, steps=steps, batch_size=32)
    error, depth = map(np.asarray, gd.run(rotate)(model, test))
    distance = np.abs(test).max(1)
    return error.mean(), depth[distance < 2].mean(), depth[distance > 4].mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600)
    error, near, far = train(parser.parse_args().steps)
    print(f"Squared error: {error:.2f}. Running no layer gives 16.7.")
    print(f"Layers run for a point within 2 of the origin: {near:.1f}. For one beyond 4: {far:.1f}.")


if __name__ == "__main__":
    main()
