import jax
import numpy as np
import pytest

import jaxlowp as lp

from helpers import ASYMMETRIC, assert_same, assert_trees_equal, normal, round_trip

X, W = normal(300, 70) @ normal(70, 70, seed=1), normal(70, 24, seed=2)


def errors(x, w, q):
    return ((x.astype(float) @ (w.astype(float) - np.asarray(q, float))) ** 2).sum(-2)


@pytest.mark.parametrize(
    "scheme", ["mxfp4", "nvfp4", "int8", "nf4", "iq4_nl", "q4_1", ASYMMETRIC], ids=str
)
@pytest.mark.slow
def test_it_beats_rounding_to_nearest_in_the_same_format(scheme):
    q, nearest = lp.gptq(W, X.T @ X, scheme, axis=0), lp.quantize(W, scheme, axis=0)
    assert jax.tree.map(jax.typeof, jax.tree.leaves(q)) == jax.tree.map(
        jax.typeof, jax.tree.leaves(nearest)
    )
    assert jax.tree.structure(q) == jax.tree.structure(nearest)
    assert errors(X, W, q).sum() < 0.7 * errors(X, W, nearest).sum()


def test_error_feedback_equals_the_textbook_form():
    """Frantar et al.'s update by the inverse Hessian, in float64, under the same scales."""
    gram = (X.T @ X).astype(float)
    q = lp.gptq(W, gram, lp.Scheme("int4_sym", "axis"), axis=0)
    order, scale = np.argsort(-np.diag(gram)), np.asarray(q.scales[0], float)
    hessian = gram + 0.01 * np.diag(gram).mean() * np.eye(70)
    inverse, w = np.linalg.inv(hessian), W.astype(float)
    for i in order:
        rounded = np.clip(np.rint(w[i] / scale), -7, 7) * scale
        w -= np.outer(inverse[:, i], (w[i] - rounded) / inverse[i, i])
        inverse -= np.outer(inverse[:, i], inverse[i]) / inverse[i, i]
    np.testing.assert_allclose(np.asarray(q), w, atol=1e-5)


@pytest.mark.parametrize("kind", ["rank one", "dead", "zero", "huge", "tiny"])
@pytest.mark.sampled(1)
def test_poor_statistics_do_no_harm(kind):
    x = {"rank one": X[:1], "dead": X * (np.arange(70) % 3 == 0), "zero": 0 * X}.get(kind, X)
    gram = x.T @ x * np.float32({"huge": 1e30, "tiny": 1e-30}.get(kind, 1))
    q = lp.gptq(W, gram, "mxfp4", axis=0)
    assert (errors(x, W, q) <= errors(x, W, round_trip(W, "mxfp4", axis=0))).all()


def test_bad_values():
    nearest = lp.quantize(W, "mxfp4", axis=0)
    for gram in (np.full((70, 70), np.nan, "f4"), -X.T @ X):
        assert_trees_equal(lp.gptq(W, gram, "mxfp4", axis=0), nearest)
    w = W.copy()
    w[40, 3] = np.inf
    q = lp.gptq(w, X.T @ X, "mxfp4", axis=0)
    assert_same(np.isnan(np.asarray(q)), np.isnan(round_trip(w, "mxfp4", axis=0)))


@pytest.mark.slow
def test_stacked_layers_with_a_gram_matrix_each():
    x, w = np.stack([X, X[:, ::-1]]), np.stack([W.T, 100 * W.T]).astype(jax.numpy.bfloat16)
    q, nearest = lp.gptq(w, x.mT @ x, "nvfp4"), lp.quantize(w, "nvfp4")
    assert (errors(x, w.mT, q.mT).sum(1) < 0.7 * errors(x, w.mT, nearest.mT).sum(1)).all()


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"needs \(24, 24\)"):
        lp.gptq(W, X.T @ X, "mxfp4")
    with pytest.raises(ValueError, match="along one axis"):
        lp.gptq(W, X.T @ X, "fp8_block", axis=0)
