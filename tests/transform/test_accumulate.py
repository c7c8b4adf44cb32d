"""`simulate(accumulate=...)` against loops in NumPy's float16."""

import itertools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax import lax

import jaxlowp as lp

from helpers import assert_close, assert_same, normal


def half(*shape, seed=0):
    return normal(*shape, seed=seed).astype("f2").astype("f4")


def in_order(terms):
    """Every partial sum. Float64 holds each one exactly before it is rounded."""
    sums = itertools.accumulate(terms, lambda s, t: np.float16(s + np.float64(t)), initial=0)
    return np.array(list(sums)[1:])


def ordered(fn, *args):
    return jax.jit(lp.simulate(fn, accumulate="float16"))(*args)


def test_sums():
    x = half(5, 3, 40)
    total, partial = ordered(lambda x: (x.sum((2, 0)), lax.cumsum(x, 2, reverse=True)), x)
    assert_same(total, in_order(x.transpose(0, 2, 1).reshape(-1, 3))[-1])
    assert_same(partial, np.moveaxis(in_order(np.moveaxis(x, 2, 0)[::-1])[::-1], 0, 2))
    assert_same(ordered(jnp.sum, x[:0]), 0)


def test_a_product_adds_exact_products():
    a, b = half(6, 2, 3, 7), half(7, 4, 6, 2, seed=1)
    got = ordered(lambda a, b: lax.dot_general(a, b, (((3, 0), (0, 2)), ((1,), (3,)))), a, b)
    assert_same(got, in_order(np.einsum("kbml,lnkb->klbmn", a, b).reshape(-1, 2, 3, 4))[-1])


CONVOLUTIONS = {
    "plain": ((2, 6, 5, 4), (3, 2, 4, 3), {}),
    "dilated": (
        (2, 6, 5, 4),
        (3, 2, 4, 3),
        {"lhs_dilation": (2, 1), "rhs_dilation": (1, 2), "window_strides": (3, 2)},
    ),
    "feature groups": ((2, 6, 5, 4), (3, 2, 2, 6), {"feature_group_count": 2}),
    "batch groups": ((4, 6, 5, 4), (3, 2, 4, 6), {"batch_group_count": 2}),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
@pytest.mark.sampled(1)
def test_a_convolution_goes_by_window_and_then_by_channel(name):
    x, kernel, options = (
        half(*CONVOLUTIONS[name][0]),
        half(*CONVOLUTIONS[name][1]),
        CONVOLUTIONS[name][2],
    )
    settings = {"window_strides": (1, 1), "dimension_numbers": ("NHWC", "HWIO", "NHWC")} | options

    def convolve(x, kernel):
        return lax.conv_general_dilated(x, kernel, padding=((2, -1), (0, 1)), **settings)

    taps = np.eye(kernel[..., 0].size, dtype="f4").reshape(-1, *kernel.shape[:3], 1)
    terms = np.array([convolve(x, kernel * tap) for tap in taps])
    assert_same(ordered(convolve, x, kernel), in_order(terms)[-1])
    assert_close(lp.simulate(convolve, accumulate="a100")(x, kernel), terms.sum(0), 1e-6)


def test_a_pooling_sum():
    x = half(2, 50)
    got = ordered(lambda x: lax.reduce_window(x, 0.0, lax.add, (1, 25), (1, 25), "VALID"), x)
    assert_same(got, in_order(x.reshape(2, 2, 25).transpose(2, 0, 1))[-1])


def test_the_gradient_passes_through_and_a_backward_pass_is_accumulated():
    def loss(w, x):
        return (x @ w).sum()

    w, x = np.ones(1, "f4"), np.ones((4096, 1), "f4")
    assert jax.grad(lp.simulate(loss, accumulate="float16"))(w, x) == 4096
    assert ordered(jax.grad(loss), w, x) == 2048


def test_memory_does_not_grow_with_the_length_of_the_sum():
    def temporaries(length):
        a, b = (jax.ShapeDtypeStruct(s, "float32") for s in [(64, length), (length, 64)])
        compiled = jax.jit(lp.simulate(jnp.matmul, accumulate="float16")).lower(a, b).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporaries(4096) == temporaries(64)


def test_a_sum_in_no_order_is_named():
    with pytest.warns(UserWarning, match="cannot give.*scatter-add at .*test_accumulate.py"):
        lp.simulate(lambda x: x.at[jnp.arange(4) // 2].add(x), "bf16", accumulate="bf16")(half(4))


@pytest.mark.slow
def test_a_chip_gets_the_dtype_that_the_program_would_hand_it():
    a, b = normal(2, 4, 128).astype(ml_dtypes.float8_e4m3fn).astype("f4")

    def product(a, b):
        return a @ b.T

    def on_chip(dtype):
        return lp.tensor_core_matmul(a.astype(dtype), b.T.astype(dtype), chip="h100")

    fp8 = on_chip(jnp.float8_e4m3fn)
    assert (fp8 != on_chip(jnp.bfloat16)).any()
    narrowed = lp.autocast(product, "bfloat16")
    assert_same(lp.simulate(narrowed, accumulate="h100")(a, b), on_chip(jnp.bfloat16))
    qa, qb = (lp.quantize(x, "fp8") for x in (a, b))
    bare = [q.codes.view(jnp.float8_e4m3fn) for q in (qa, qb)]
    want = lp.tensor_core_matmul(bare[0], bare[1].T, chip="h100") * qa.scales * qb.scales.T
    assert_close(lp.simulate(product, accumulate="h100")(qa, qb), want, 2e-7)

    # Beside 256 times 256, the short accumulator loses each 1, and then the rest cancels.
    a, b = np.float32([[[256, *[1] * 8, 256]], [[256, *[1] * 8, -256]]])
    assert lp.simulate(product, "e4m3", accumulate="h100")(a, b) == 0
    assert lp.simulate(product, "float16", accumulate="h100")(a, b) == 8
    with pytest.raises(ValueError, match="v100"):
        lp.simulate(product, accumulate="v100")(a.astype(jnp.bfloat16), b.astype(jnp.bfloat16))
