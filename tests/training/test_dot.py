import jax
import numpy as np
import pytest

import jaxlowp as lp

from helpers import assert_close, normal, round_trip, sqnr

pytestmark = pytest.mark.filterwarnings("ignore:Activations in")
MATMUL = (((1,), (0,)), ((), ()))


def products(dot, x, w, g, dims=MATMUL):
    y, pull_back = jax.vjp(lambda x, w: dot(x, w, dims, precision="highest"), x, w)
    return y, *pull_back(g)


@pytest.mark.slow
def test_each_product_blocks_along_its_own_contraction():
    x, w, g = normal(2, 24, 64), normal(64, 40, seed=1), normal(2, 24, 40, seed=2)
    dot = lp.quantized_dot_general(activations="mxfp4", weights="nvfp4", gradients=("int4", "up"))
    got = products(dot, x, w, g, (((2,), (0,)), ((), ())))
    x, g = x.reshape(48, 64), g.reshape(48, 40)
    want = [
        round_trip(x, "mxfp4", axis=1) @ round_trip(w, "nvfp4", axis=0),
        round_trip(g, "int4", axis=1, rounding="up") @ round_trip(w, "nvfp4", axis=1).T,
        round_trip(x, "mxfp4", axis=0).T @ round_trip(g, "int4", axis=0, rounding="up"),
    ]
    for a, b in zip(got, want, strict=True):
        np.testing.assert_allclose(a.reshape(b.shape), b, atol=1e-4)


def test_any_dimension_numbers():
    # Small integers are exact in MXFP8, so only a misplaced axis can change the result.
    x, w, g = (np.round(normal(*s)) for s in [(3, 2, 5, 4), (4, 6, 2, 3), (2, 5, 6)])
    dims = (((3, 0), (0, 3)), ((1,), (2,)))
    got = products(lp.quantized_dot_general("mxfp8"), x, w, g, dims)
    for a, b in zip(got, products(jax.lax.dot_general, x, w, g, dims), strict=True):
        np.testing.assert_array_equal(a, b)


def test_stochastic_gradients_get_new_bits_from_new_data():
    dot = lp.quantized_dot_general("nvfp4", activations=None, weights=None)
    g, eye = normal(32, 32), np.eye(32, dtype=np.float32)
    dx = jax.jit(lambda g: products(dot, eye, eye, g)[1])
    other = g.copy()
    other[0, 0] = np.nextafter(g[0, 0], 0)
    assert (dx(g) == dx(g)).all()
    assert (dx(g) != dx(other)).mean() > 0.1


@pytest.mark.slow
def test_on_an_explicit_mesh(make_mesh):
    x, w, g, mesh = normal(128, 64), normal(64, 32), normal(128, 32), make_mesh("Explicit")
    dot = lp.quantized_dot_general("mxfp8")
    want = products(dot, x, w, g)
    with jax.set_mesh(mesh):
        x, g = jax.device_put((x, g), jax.P("d"))
        got = products(dot, x, jax.device_put(w, jax.P()), g)
    for a, b in zip(got, want, strict=True):
        np.testing.assert_allclose(a, b, atol=1e-4)


def test_bad_arguments():
    with pytest.raises(ValueError, match="Give a preset"):
        lp.quantized_dot_general()
    with pytest.raises(ValueError, match="weights: Unknown scheme"):
        lp.quantized_dot_general("mxfp8", weights="fp3")
    with pytest.raises(ValueError, match="key is only used"):
        lp.quantized_dot_general("mxfp8", key=jax.random.key(0))


@pytest.mark.slow
def test_noise_is_fresh_when_only_the_gradient_repeats():
    dot, eye = lp.quantized_dot_general("nvfp4"), np.eye(16, dtype=np.float32)
    g = np.full((16, 16), 5, np.float32)  # midway between E2M1's 4 and 6
    g[0] = 6
    dw = jax.lax.map(lambda w: products(dot, eye, w, g)[2], normal(400, 16, 16))
    assert np.abs(dw.mean(0)[1:] - 5).max() < 0.25


@pytest.mark.parametrize(
    ("recipe", "decibels"), [("int8", 33), ("fp8", 27), ("nvfp4", 14), ("nvfp4_full", 14)]
)
@pytest.mark.slow
def test_a_recipe_is_close_and_saves_no_float_operand(recipe, decibels):
    x, w, g = normal(72, 64), normal(64, 48, seed=1), normal(72, 48, seed=2)
    dot = lp.quantized_dot_general(recipe)
    got = jax.jit(products, static_argnums=0)(dot, x, w, g)
    for a, b in zip(products(jax.lax.dot_general, x, w, g), got, strict=True):
        assert decibels < sqnr(a, b) < decibels + 10
    saved = jax.eval_shape(lambda *v: jax.vjp(lambda *v: dot(*v, MATMUL), *v)[1], x, w)
    assert all(v.dtype == np.uint8 or v.size <= 72 for v in jax.tree.leaves(saved))


def test_the_hadamard_transform_cancels_in_the_product():
    x, w, g = normal(40, 8), normal(8, 8, seed=1), normal(40, 8, seed=2)
    fine = lp.Recipe(gradients=lp.Scheme("float16", 16), hadamard=True)
    got = products(lp.quantized_dot_general(fine), x, w, g)[2]
    np.testing.assert_allclose(got, x.T @ g, atol=2e-2)


def test_only_the_weights_gradient_is_quantized_after_a_hadamard_transform():
    # Sixteenths keep the transform exact. The 40 rows are padded to three groups of 16.
    x, w, g = (np.round(16 * normal(n, 16, seed=i)) / 16 for i, n in enumerate([40, 16, 40]))
    signs = [1 if sign == "+" else -1 for sign in "+--+++-+---+-+++"]
    hadamard = [[(-1) ** (i & j).bit_count() * signs[j] / 4 for j in range(16)] for i in range(16)]
    mix = np.kron(np.eye(3), hadamard)[:, :40].astype(np.float32)
    tiles = round_trip(w, lp.get_scheme("nvfp4", block=(16, 16)))
    want = (
        round_trip(x, "nvfp4") @ tiles,
        round_trip(g, "nvfp4") @ tiles.T,
        round_trip(x.T @ mix.T, "nvfp4") @ round_trip(g.T @ mix.T, "nvfp4").T,
    )
    dot = lp.quantized_dot_general("nvfp4_full", gradients="nvfp4")  # not stochastic
    assert_close(jax.jit(products, static_argnums=0)(dot, x, w, g), want, 1e-6)


def penalty(dot):
    def fn(x, w):
        grads = jax.grad(lambda x, w: jax.numpy.sin(dot(x, w)).sum(), (0, 1))(x, w)
        return sum((g**2).sum() for g in grads)

    return jax.jit(jax.grad(fn, (0, 1)))(normal(8, 32), normal(32, 4, seed=1) / 6)


@pytest.mark.slow
def test_second_derivatives_pass_straight_through():
    dot = lp.quantized_dot_general(weights="int8", activations="int8")
    want = penalty(lambda x, w: lp.fake_quantize(x, "int8") @ lp.fake_quantize(w, "int8", axis=0))
    assert_close(penalty(lambda x, w: dot(x, w, MATMUL)), want)


@pytest.mark.parametrize(
    "product",
    [
        lambda w, x: x @ w,
        lambda w, x: jax.lax.ragged_dot(x, w[None], np.int32([8])),
        lambda w, x: jax.lax.conv(x[..., None], w.T[..., None], (1,), "VALID"),
    ],
)
def test_with_quantized_gradients_they_are_refused(product):
    aware = lp.quantization_aware(product, "fp8")
    x, w = normal(8, 32), normal(32, 4)
    gradient = jax.grad(lambda w, x: aware(w, x).sum(), 1)  # its own gradient is a constant
    for second in (
        jax.grad(lambda w: (gradient(w, x) ** 2).sum()),
        lambda w: jax.jvp(lambda w: gradient(w, x), [w], [w]),
    ):
        with pytest.raises(NotImplementedError, match="cannot be differentiated twice"):
            jax.eval_shape(second, w)
