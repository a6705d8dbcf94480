"""A VAE that learns to classify 8 × 8 digits from two labels for each class, and many images without one.

It is the model M2 of Kingma et al. (2014). An image is explained by its class and by a continuous style. The class is
observed where there is a label, and enumerated where there is none. The same program then predicts with no labels.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gradice as gd
from gradice import nn

PIXELS, CLASSES, STYLES, HIDDEN = 64, 10, 4, 64
LABELS_PER_CLASS, NOISE = 2, 0.2


class VAE(gd.Module):
    def __init__(self):
        self.classify = nn.MLP([PIXELS, HIDDEN, CLASSES])
        self.encode = nn.MLP([PIXELS + CLASSES, HIDDEN, 2 * STYLES])
        self.decode = nn.MLP([CLASSES + STYLES, HIDDEN, PIXELS])


def negative_elbo(model, batch):
    """`batch` holds the images, and their labels with −1 for none."""
    with gd.plate("data", batch) as (image, label):
        q_digit = gd.Categorical(logits=model.classify(image))
        digit = gd.observe("digit", q_digit, label, where=label >= 0, estimator=gd.Enumerate())
        code = jax.nn.one_hot(digit, CLASSES)

        loc, log_scale = model.encode(jnp.concatenate([image, code])).reshape(2, STYLES)
        q_style = gd.Normal(loc, jnp.exp(log_scale))
        style = gd.sample("style", q_style)

        gd.observe("image", gd.Normal(jax.nn.sigmoid(model.decode(jnp.concatenate([code, style]))), NOISE), image)
        gd.cost("style_kl", q_style.kl(gd.Normal(jnp.zeros(STYLES), 1.0)).sum())
        gd.cost("digit_kl", q_digit.kl(gd.Categorical(logits=jnp.zeros(CLASSES))), weight=label < 0)
        gd.metric("labelled_accuracy", q_digit.mode == label, weight=label >= 0)
        return digit


def learn(steps):
    """The test accuracy after training on the labelled images alone, and after going on with all the images."""
    images, labels = gd.digits()
    random = np.random.default_rng(0)
    test, train = np.split(random.permutation(len(images)), [400])
    known = np.concatenate([train[labels[train] == digit][:LABELS_PER_CLASS] for digit in range(CLASSES)])
    visible = np.where(np.isin(np.arange(len(labels)), known), labels, -1)

    def batches(others):
        while True:  # every batch holds some labels, which keep each class tied to its digit
            rows = np.concatenate([random.choice(known, 16), random.choice(others, 48)])
            yield images[rows], visible[rows]

    gd.seed(0)
    model, predict, accuracies = VAE(), gd.run(negative_elbo, greedy=True), []
    trainer = gd.Trainer(negative_elbo, model, optax.adam(3e-3))
    for others, until in (known, max(steps // 8, 1)), (train, steps):
        trainer.fit(batches(others), steps=until)
        accuracies.append(np.mean(predict(model, (images[test], np.full(len(test), -1))) == labels[test]))
    return accuracies


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1200)
    alone, together = learn(parser.parse_args().steps)
    print(f"Test accuracy from the {CLASSES * LABELS_PER_CLASS} labelled images alone: {alone:.1%}")
    print(f"Test accuracy with the unlabelled images too: {together:.1%}")


if __name__ == "__main__":
    main()
