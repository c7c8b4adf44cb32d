"""Calibration that knows the loss's gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxlowp.calibration.model import Calibrator, Sample
from jaxlowp.calibration.outputs import quantize_in_stages
from jaxlowp.checkpoint.pretrained import open_model
from jaxlowp.llm import llama
from jaxlowp.llm.gradients import gradients
from jaxlowp.llm.loading import language_model

import tiny_llama
from helpers import normal

W = normal(64, 32) * 4
GRADIENTS = normal(2, 99, 3, seed=1) @ normal(2, 3, 16, seed=2)  # two heads, of low rank
GRAMS = GRADIENTS.swapaxes(1, 2) @ GRADIENTS


def whole_numbers(ids, target):
    return np.rint(target)


def test_later_outputs_cancel_the_errors_of_earlier_ones():
    def loss(values):
        return np.square(np.einsum("hti,khi->hkt", GRADIENTS, (W - values).reshape(64, 2, 16)))

    values = quantize_in_stages(W, GRAMS, whole_numbers)
    assert (values == np.rint(values)).all()
    assert loss(values).sum() < 0.4 * loss(np.rint(W)).sum()


@pytest.mark.parametrize("gram", [0, np.nan, np.eye(16)], ids=["zero", "NaN", "unrelated"])
def test_outputs_stand_alone_without_related_gradients(gram):
    np.testing.assert_array_equal(
        quantize_in_stages(W, 0 * GRAMS + gram, whole_numbers), np.rint(W)
    )


def test_a_bad_weight_spoils_no_other_output():
    w = W.copy()
    w[0, :16:2], w[1, 16::2] = np.nan, np.inf
    np.testing.assert_array_equal(
        np.isfinite(quantize_in_stages(w, GRAMS, whole_numbers)), np.isfinite(w)
    )


@pytest.mark.slow
def test_rows_with_large_gradients_get_the_care():
    x = np.concatenate([normal(256, 24, seed=s) @ normal(24, 64, seed=s + 2) for s in (1, 2)])
    calibrate = Calibrator(lambda p, x: x @ p["w"], share_tensor_scales=False)

    def errors(*lengths):
        sample = Sample(x, x, None, {"w": np.repeat(np.float32(lengths), 256)})
        q = calibrate({"w": W}, [sample], "mxfp4").params["w"]
        return np.square(x @ (W - np.asarray(q))).reshape(2, -1).sum(1)

    even, first = errors(1, 1), errors(100, 1)
    assert first[0] < 0.6 * even[0]
    assert first[1] > even[1]
    np.testing.assert_allclose(errors(0, np.nan), even, rtol=0.1)


@pytest.mark.slow
def test_the_gradients_give_the_curvature_of_the_kl(tmp_path):
    """A small bias `b` on the first token's outputs adds `mean((g @ b) ** 2) / 2` to the KL."""
    config, weights = tiny_llama.write(tmp_path)
    ids, name = np.full((512, 1), 7, np.int32), "model.layers.0.mlp.up_proj.bias"
    found = gradients(language_model(open_model(tmp_path)), [ids, ids])[0]

    def logs(bias):
        x = llama.embed(weights, ids[:1])
        for layer, extra in enumerate([{name.removeprefix(llama.prefix(0)): bias}, {}]):
            x, _ = llama.layer(config, llama.layer_weights(config, weights, layer) | extra, x)
        return jax.nn.log_softmax(llama.head(config, weights, x))

    @jax.jit
    def curvature(zero):
        kl = jax.hessian(lambda bias: (jnp.exp(logs(zero)) * (logs(zero) - logs(bias))).sum())
        return jnp.trace(kl(zero))

    lengths = np.concatenate([batch["mlp.up_proj.weight"] for batch in found.lengths])
    np.testing.assert_allclose(np.square(lengths).mean(), curvature(np.zeros(64, "f4")), rtol=0.1)
