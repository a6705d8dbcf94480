import jax
import numpy as np
import pytest
from scipy import special

import gradice as gd

CONTEXT = gd.Context()
X, Y = np.random.default_rng(0).normal(size=(2, 4, 2, 3)).astype(np.float32)
P, Q = special.expit(X), special.expit(Y)
SOFT = special.softmax(Y, -1)
LABELS = Y.argmax(-1)
GAN = {"real_scores": X, "fake_scores": Y}


@gd.term
def compute_bernoulli_kl(context, x, y):
    return gd.kl_divergence.call(context, gd.Bernoulli(logits=x), gd.Bernoulli(logits=y))


CASES = [
    (gd.cross_entropy, {"logits": X, "labels": LABELS}, -(np.eye(3)[LABELS] * special.log_softmax(X, -1)).sum() / 4),
    (gd.cross_entropy, {"logits": X, "labels": SOFT}, -(SOFT * special.log_softmax(X, -1)).sum() / 4),
    (gd.binary_cross_entropy, {"logits": X, "labels": Q}, -(Q * np.log(P) + (1 - Q) * np.log(1 - P)).sum() / 4),
    (compute_bernoulli_kl, {"x": X, "y": Y}, (special.rel_entr(P, Q) + special.rel_entr(1 - P, 1 - Q)).sum() / 4),
    (gd.l1_loss, {"prediction": X, "target": Y}, abs(X - Y).mean()),
    (gd.l2_loss, {"prediction": X, "target": Y}, ((X - Y) ** 2).mean() / 2),
    (
        gd.feature_matching,
        {"fake_features": [X, P[:, 0]], "real_features": [Y, Q[:, 0]]},
        abs(X - Y).mean() + abs(P - Q)[:, 0].mean(),
    ),
    (gd.minimax_discriminator_loss, GAN, -np.log(P * (1 - Q)).mean()),
    (gd.minimax_generator_loss, GAN, np.log(1 - Q).mean()),
    (gd.non_saturating_generator_loss, GAN, -np.log(Q).mean()),
    (gd.least_squares_discriminator_loss, GAN, ((X - 1) ** 2 + Y**2).mean() / 2),
    (gd.least_squares_generator_loss, GAN, ((Y - 1) ** 2).mean() / 2),
    (gd.hinge_discriminator_loss, GAN, (np.maximum(0, 1 - X) + np.maximum(0, 1 + Y)).mean()),
    (gd.hinge_generator_loss, GAN, -Y.mean()),
]


@pytest.mark.parametrize(("term", "batch", "expected"), CASES, ids=[case[0].name for case in CASES])
def test_a_batch_and_a_plate_both_match_the_formula(term, batch, expected):
    def program(batch):
        with gd.plate("data", batch) as row:
            gd.cost("loss", term.terms(CONTEXT, **row))

    @jax.jit
    def both(batch, key):
        return term(CONTEXT, **batch), gd.expectation(program)(batch, key=key)

    np.testing.assert_allclose(both(batch, jax.random.key(0)), expected, rtol=1e-5)


def test_cross_entropy_at_the_edges():
    loss = jax.jit(lambda labels: gd.cross_entropy(CONTEXT, logits=np.array([[0, 0, -np.inf]]), labels=labels))
    assert loss(np.array([[1.0, 0, 0]])) == loss(np.array([0])) == pytest.approx(np.log(2))
    assert np.isnan(loss(np.array([3]))) and np.isnan(loss(np.array([-1])))


@pytest.mark.parametrize("term", [gd.cross_entropy, gd.binary_cross_entropy])
def test_traced_labels_beyond_one_give_nan(term):
    assert np.isnan(jax.jit(lambda labels: term(CONTEXT, logits=X, labels=labels))(255 * SOFT))


def test_unsigned_pixels_do_not_wrap():
    assert gd.l1_loss(CONTEXT, prediction=np.uint8([1]), target=np.uint8([3])) == 2


@pytest.mark.parametrize(
    ("term", "values", "message"),
    [
        (gd.l2_loss, {"prediction": np.ones((3, 1)), "target": np.ones(3)}, "one shape"),
        (gd.cross_entropy, {"logits": X, "labels": LABELS * 1.0}, "labels must be integers"),
        (gd.cross_entropy, {"logits": LABELS, "labels": X}, "labels must be integers"),
        (gd.cross_entropy, {"logits": np.ones((3, 1)), "labels": np.ones((3, 1))}, "binary_cross_entropy"),
        (gd.cross_entropy, {"logits": np.ones(3), "labels": np.array([2, 1, 2])}, "probabilities.*from 0 to 1"),
        (gd.binary_cross_entropy, {"logits": X, "labels": np.sign(Y)}, "ranges from -1 to 1"),
        (gd.kl_divergence, {"q": gd.Normal(X[0]), "prior": gd.Normal(X)}, "does not broadcast"),
        (gd.feature_matching, {"fake_features": [X, X[:1]], "real_features": [X, X[:1]]}, "same examples"),
        (gd.feature_matching, {"fake_features": [X, X], "real_features": [X]}, "same layers"),
        (gd.hinge_discriminator_loss, {"real_scores": X, "fake_scores": Y[:1]}, "equally many"),
    ],
)
def test_invalid_arguments_are_rejected(term, values, message):
    with pytest.raises(gd.ArgumentError, match=message):
        jax.eval_shape(lambda: term(CONTEXT, **values))
