"""Random programs, each beside its hand-written equal: in values and two orders of derivatives."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxlowp as lp

from helpers import assert_close, normal

N = 32  # one block

# Each makes an (N, N) matrix of a stack of two, with its rows still the rows.
VIEWS = [
    lambda w, s: w[1],
    lambda w, s: s * w[0],
    lambda w, s: -jnp.split(w, 2)[1].reshape(N, N) / 3,
    lambda w, s: jnp.concatenate([w[0, :, :8], w[1, :, 8:]], 1),
    lambda w, s: jnp.concatenate([w[0, :16], w[1, 16:]]) * s,
    lambda w, s: w.transpose(2, 0, 1)[:, 1].T,
    lambda w, s: jnp.stack([w[1], w[0]])[(s > 0).astype(int)],
]
PRODUCTS = [
    lambda x, w: x @ w,
    lambda x, w: (w.T @ x.T).T,
    lambda x, w: jnp.einsum("bd,dhk->bhk", x, w.reshape(N, 2, -1)).reshape(x.shape),
    lambda x, w: jax.vmap(jnp.dot, (0, None))(x, w),
]


CALLS = [
    lambda fn: fn,
    jax.jit,
    jax.checkpoint,
    lambda fn: lambda x, *rest: lax.cond(x[0, 0] < 99, fn, lambda x, *_: x, x, *rest),
    lambda fn: lambda x, *rest: lax.fori_loop(0, 2, lambda _, x: fn(x, *rest), x),
]
FUNCTIONS = [jnp.tanh, jnp.sin, jax.nn.softplus, lambda y: y * jax.nn.sigmoid(y)]


def program(seed, multiply=lambda product, x, w: product(x, w)):
    """Two layers. `multiply` lets the hand-written equal change each product."""
    rng, layers = np.random.default_rng(seed), []

    def layer(view, product, function, x, w, s):
        return function(multiply(product, x, view(w, s)))

    def pick(options):
        return options[rng.integers(len(options))]

    for _ in range(2):
        fn = functools.partial(layer, pick(VIEWS), pick(PRODUCTS), pick(FUNCTIONS))
        layers.append(pick(CALLS)(pick(CALLS)(fn)))

    def run(ws, x, s):
        for fn, w in zip(layers, ws, strict=True):
            x = fn(x, w, s)
        return x

    return run


def orders(fn, ws, x, s):
    """The output, the gradient, and the gradient of a penalty on the input's gradient."""

    def loss(ws, x, s):
        return jnp.sin(fn(ws, x, s)).sum()

    def penalty(ws, x, s):
        return jnp.square(jax.grad(loss, 1)(ws, x, s)).sum()

    frozen = isinstance(ws[0], lp.QuantizedArray)
    steps = [jax.grad(f, (0, 1, 2)[frozen:]) for f in (loss, penalty)]
    return jax.jit(lambda *args: [step(*args) for step in (fn, *steps)])(ws, x, s)


def straight_through(x, value):
    return value + (x - lax.stop_gradient(x))


def in_mxfp8(x):
    return straight_through(x, lp.dequantize(lp.quantize(lax.stop_gradient(x), "mxfp8")))


def in_float16(product, x, w):
    """Rounds the operands, and in every derivative the arrays that stand for them."""

    @jax.custom_vjp
    def narrowed(x, w):
        return product(*(lax.reduce_precision(v, 8, 10) for v in (x, w)))

    def back(saved, g):
        x, w = saved
        return in_float16(jnp.matmul, g, w.T), in_float16(jnp.matmul, x.T, g)

    narrowed.defvjp(lambda x, w: (narrowed(x, w), (x, w)), back)
    return narrowed(x, w)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:A second derivative passes")
def test_a_random_program(seed):
    ws, x, s = [normal(2, N, N, seed=seed + i) / 6 for i in (1, 2)], normal(3, N, seed=seed), 0.5
    packed = [lp.quantize(w, "mxfp4", axis=1) for w in ws]
    floats, s = list(map(np.asarray, packed)), np.float32(s)
    with_activations = program(seed, lambda product, x, w: product(in_mxfp8(x), w))
    if seed % 4 == 0:
        got = orders(lp.quantized(program(seed), activations="mxfp8"), packed, x, s)
        y, *grads = orders(with_activations, floats, x, s)
        want = [y, *(g[1:] for g in grads)]
    elif seed % 4 == 1:
        got = orders(lp.quantization_aware(program(seed), lp.Recipe("mxfp4")), ws, x, s)
        want = orders(program(seed), floats, x, s)
    elif seed % 4 == 2:
        got = orders(lp.quantization_aware(program(seed), lp.Recipe("mxfp4", "mxfp8")), ws, x, s)
        want = orders(with_activations, floats, x, s)
    else:
        got = orders(lp.autocast(program(seed), "float16"), ws, x, s)
        want = orders(program(seed, in_float16), ws, x, s)
        narrow = orders(lp.autocast(program(seed), "float16", activations=True), ws, x, s)
        for a, b in zip(narrow, want, strict=True):
            assert_close(a, b, 1e-2)
    # A last bit of float32 can move an operand to the next float16.
    for a, b, rounding in zip(got, want, (5e-5, 1e-4, 1e-3), strict=True):
        assert_close(a, b, rounding if seed % 4 == 3 else 2e-5)
