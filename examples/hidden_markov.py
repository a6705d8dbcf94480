"""Fits a hidden Markov model to sequences of unequal length, and then decodes their states.

One program draws the data from the true model, gives the likelihood for training, and gives the likeliest states.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gradice as gd

SEQUENCES, SHORTEST, LONGEST = 128, 20, 80
TRANSITION = np.array([[0.90, 0.08, 0.02], [0.05, 0.80, 0.15], [0.20, 0.10, 0.70]])
TRUTH = {"start": np.zeros(3), "transition": np.log(TRANSITION), "means": np.array([-1.5, 0, 1.5]), "log_scale": -0.5}


def hmm(params, batch):
    """`batch` holds the padded sequences, or `None` to draw them, and their lengths."""
    with gd.plate("sequences", batch) as (sequence, length), gd.marginalize("likelihood"):

        def step(logits, inputs):
            t, x = inputs
            state = gd.sample("state", gd.Categorical(logits=logits))
            emission = gd.Normal(params["means"][state], jnp.exp(params["log_scale"]))
            # Past the end of a sequence the chain runs on unobserved, which leaves the likelihood as it is.
            x = gd.observe("x", emission, x, where=t < length)
            return params["transition"][state], (state, x)

        return gd.scan(step, params["start"], (jnp.arange(LONGEST), sequence))[1]


def learn(steps):
    """The fitted transition matrix, and the share of the states that Viterbi's algorithm gets right."""
    lengths = np.random.default_rng(0).integers(SHORTEST, LONGEST + 1, SEQUENCES)
    states, sequences = gd.run(hmm)(TRUTH, (None, lengths), key=jax.random.key(0))
    within = np.arange(LONGEST) < lengths[:, None]
    data = np.where(within, sequences, np.nan), lengths

    # The means start in order, so that the learned states have the true ones' numbers.
    guess = {"start": np.zeros(3), "transition": np.zeros((3, 3)), "means": np.array([-0.5, 0, 0.5]), "log_scale": 0.0}
    trainer = gd.Trainer(hmm, jax.tree.map(jnp.float32, guess), optax.adam(optax.cosine_decay_schedule(0.1, steps)))
    trainer.fit(data, steps=steps, batch_size=32)

    decoded = gd.posterior(hmm)(trainer.model, data).mode["state"]
    return np.asarray(jax.nn.softmax(trainer.model["transition"])), np.mean(np.asarray(decoded == states)[within])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500)
    transition, accuracy = learn(parser.parse_args().steps)
    print("The true transition matrix, and the learned one:")
    for rows in zip(TRANSITION, transition, strict=True):
        print("    ".join(" ".join(f"{p:.2f}" for p in row) for row in rows))
    print(f"The likeliest paths have {accuracy:.1%} of the states right.")


if __name__ == "__main__":
    main()
