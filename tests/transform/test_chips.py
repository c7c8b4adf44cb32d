"""`simulate` on a TPU or a GPU, at each precision."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import jaxlowp as lp

from helpers import compilations, normal, sqnr


def product(a, b, chip, precision=None):
    return jax.jit(
        lp.simulate(lambda a, b: jnp.matmul(a, b, precision=precision), accumulate=chip)
    )(a, b)


def test_the_digits_that_a_tpu_printed():
    """In JAX's issue tracker, number 16349."""
    a = np.float32([[0.3744, 0.1656], [0.4707, 0.1663]])
    b = np.float32([[0.3946, 0.1186], [0.1569, 0.3145]])
    printed = np.float32([[0.17405128, 0.09669876], [0.21180916, 0.10805416]])
    np.testing.assert_array_equal(product(a, b, "tpu"), printed)
    np.testing.assert_allclose(product(a, b[:, 0], "tpu"), a @ b[:, 0], rtol=2e-7)
    assert not product(a * 1e-38, b * 1e30, "tpu")[:, 0].any()  # it flushes subnormals


@pytest.mark.parametrize(
    ("chip", "precision", "bits"),
    [
        *[
            ("tpu", p, b)
            for p, b in [(None, 8), ("high", 16), ("highest", 24), ("BF16_BF16_F32_X3", 16)]
        ],
        *[
            ("h100", p, b)
            for p, b in [(None, 11), ("high", 11), ("highest", 24), ("F32_F32_F32", 24)]
        ],
        *[
            ("a100", p, b)
            for p, b in [("F16_F16_F32", 11), ("BF16_BF16_F32", 8), ("TF32_TF32_F32_X3", 21)]
        ],
        ("h100", "BF16_BF16_F32_X6", 22),
        ("h100", jax.lax.DotAlgorithm(jnp.bfloat16, jnp.bfloat16, jnp.float32), 8),
        ("v100", None, 24),
    ],
    ids=str,
)
@pytest.mark.sampled(2)
def test_each_precision_has_its_bits(chip, precision, bits):
    a, b = normal(16, 32), normal(32, 16, seed=1)
    assert abs(sqnr(np.float64(a) @ b, product(a, b, chip, precision)) / 6.02 - bits) < 1.6


@pytest.mark.slow
def test_a_gpu_rounds_to_tf32_and_spares_outer_products():
    a = np.full((2, 2), 1 + 2.0**-11, np.float32)
    assert product(a, np.eye(2, dtype="f4"), "h100")[0, 0] == 1 + 2.0**-10
    assert product(np.full((2, 1), 4091, "f4"), np.ones((1, 2), "f4"), "h100")[0, 0] == 4091


@pytest.mark.slow
def test_convolutions_and_ragged_matmuls_on_a_tpu():
    def both(x, w):
        ragged = jax.lax.ragged_dot(x[0], w, jnp.array([3, 1, 4]))
        return ragged, jax.lax.conv_general_dilated(
            x, w, (1,), "SAME", None, None, ("NWC", "WIO", "NWC")
        )

    x, w = normal(2, 8, 4), normal(3, 4, 5)
    want = both(*(v.astype(ml_dtypes.bfloat16).astype("f4") for v in (x, w)))
    for a, b in zip(lp.simulate(both, accumulate="tpu")(x, w), want, strict=True):
        np.testing.assert_allclose(a, b, atol=1e-6)


def test_an_accumulator_that_is_not_modelled_is_warned_of():
    with pytest.warns(lp.JaxlowpWarning, match="cannot give these sums"):
        product(normal(2, 4), normal(4, 2), "tpu", "BF16_BF16_BF16")


@pytest.mark.parametrize("accumulate", ["float16", "tpu"])
def test_eager_calls_compile_once(accumulate):
    fn, x = lp.simulate(lambda x: x @ x, accumulate=accumulate), jnp.ones((4, 4))
    fn(x)
    with compilations() as compiled:
        fn(x)
    assert not compiled
