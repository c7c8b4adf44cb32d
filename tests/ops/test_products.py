import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlowp as lp

from helpers import ASYMMETRIC, at_one_address, normal


def assert_close(got, want):
    assert got.shape == want.shape
    np.testing.assert_allclose(got, want, atol=1e-3)


@pytest.fixture(autouse=True)
def full_precision():
    with jax.default_matmul_precision("highest"):
        yield


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scheme", "axis", "shape"),
    [
        ("mxfp4", 0, (1024, 256)),
        ("mxfp6_e2m3", 1, (515, 301)),
        ("nvfp4", -2, (2, 333, 256)),
        ("int8", 0, (512, 300)),
        ("fp8_block", 1, (400, 520)),
        (ASYMMETRIC, 0, (515, 301)),
    ],
    ids=str,
)
def test_equals_the_dense_product(scheme, axis, shape):
    q = lp.quantize(normal(*shape), scheme, axis=axis)
    w = np.asarray(q, np.float64)
    for x in (normal(shape[-2]), normal(2, 20, shape[-2])):
        assert_close(x @ q, x @ w)
    x = normal(shape[-1], 3)
    assert_close(q @ x, w @ x)
    assert_close(jax.jit(lambda x, q: x @ q.mT)(x.T, q), x.T @ w.mT)


def test_small_and_one_dimensional_operands():
    q, v = lp.quantize(normal(8, 4), "int8"), lp.quantize(normal(8), "int8")
    assert_close(v @ q, np.asarray(v) @ np.asarray(q))
    assert_close(q @ jnp.ones(4), np.asarray(q).sum(1))
    assert lp.matmul(jnp.ones(8, jnp.bfloat16), q).dtype == np.float32
    with pytest.raises(ValueError, match=r"\(3,\) and \(8, 4\)"):
        lp.matmul(normal(3), q)


@pytest.mark.parametrize("batch", [1, 40])
@pytest.mark.sampled(1)
def test_neither_pass_holds_the_whole_weight(batch):
    x, q = normal(batch, 2048), lp.quantize(normal(2048, 2048, seed=1) / 45, "mxfp4", axis=0)
    compiled = jax.jit(jax.grad(lambda x, q: ((x @ q) ** 2).sum() / 2)).lower(x, q).compile()
    w = np.asarray(q, np.float64)
    assert_close(compiled(x, q), x @ w @ w.T)
    if jax.default_backend() == "cpu":
        assert compiled.memory_analysis().temp_size_in_bytes < 2048 * 2048


def random_case(seed):
    """Shapes and dimension numbers, with every kind of axis in a random place."""
    rng = np.random.default_rng(seed)
    batch, summed, left, right = (list(rng.choice([2, 3, 34], rng.integers(3))) for _ in range(4))
    shapes, places = [], []
    for sizes in (summed + batch + [*left[:1], 5], summed + batch + [*right[:1], 6]):
        order = rng.permutation(len(sizes))
        shapes.append([int(sizes[i]) for i in order])
        places.append(np.argsort(order).tolist())
    count = len(summed)
    return *shapes, ([p[:count] for p in places], [p[count : count + len(batch)] for p in places])


@pytest.mark.parametrize("seed", range(16))
@pytest.mark.slow
def test_any_dimension_numbers_and_their_gradients(seed):
    left, right, numbers = random_case(seed)
    scheme = ["mxfp4", "int8", "nvfp4", "fp8"][seed % 4]
    a, b = lp.quantize(normal(*left), scheme, axis=0), lp.quantize(normal(*right), scheme, axis=-1)
    x, y = np.asarray(a), np.asarray(b)
    want, pull_back = jax.vjp(lambda x, y: jax.lax.dot_general(x, y, numbers), x, y)
    g = normal(*want.shape, seed=1)

    @jax.jit
    def ours(a, b, x, y, g):
        by_x, for_x = jax.vjp(lambda x: lp.dot_general(x, b, numbers), x)
        by_y, for_y = jax.vjp(lambda y: lp.dot_general(a, y, numbers), y)
        return lp.dot_general(a, b, numbers), by_x, by_y, *for_x(g), *for_y(g)

    for got, right in zip(ours(a, b, x, y, g), [want] * 3 + [*pull_back(g)], strict=True):
        np.testing.assert_allclose(got, right, rtol=1e-5, atol=1e-3)


@pytest.mark.parametrize(
    ("shape", "axis", "numbers"),
    [
        ((512, 8, 64), 0, (((1,), (0,)), ((), ()))),
        ((520, 8, 64), 2, (((1,), (0,)), ((), ()))),
        ((8, 515, 64), 1, (((1,), (1,)), ((), ()))),
    ],
)
@pytest.mark.slow
def test_tiles_of_a_weight_with_heads(shape, axis, numbers):
    q = lp.quantize(normal(*shape) * np.exp(normal(shape[0], 1, 1)), "nvfp4", axis=axis)
    for rows in (2, 40):
        x = normal(rows, shape[numbers[0][1][0]])
        assert_close(lp.dot_general(x, q, numbers), jax.lax.dot_general(x, np.asarray(q), numbers))


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((3, 1, 2, 32), (4, 32, 5)),
        ((4, 2, 32), (3, 1, 32, 5)),
        ((32,), (2, 32, 5)),
        ((1, 2, 32), (1, 32, 1)),
        ((0, 32), (32, 5)),
    ],
)
@pytest.mark.sampled(2)
def test_matmul_broadcasts(left, right):
    a, b = lp.quantize(normal(*left), "int8"), lp.quantize(normal(*right), "mxfp4", axis=-2)
    x, y = np.asarray(a), np.asarray(b)
    for got in (x @ b, a @ y, a @ b):
        assert_close(got, x @ y)


def test_a_long_integer_sum_does_not_overflow():
    for length in (131_071, 140_000):
        q = lp.QuantizedArray.from_codes(
            np.full((2, length), 128), np.ones((2, 1)), lp.Scheme("int8", "axis")
        )
        np.testing.assert_allclose(q @ q.T, length * 128.0**2, rtol=1e-6)


def test_gradients_sum_in_float32():
    w = np.full((32, 65536), 1 / 256, np.float32)
    w[:, -4096:] = 1
    q, x = lp.quantize(w.astype(jnp.bfloat16), "mxfp4", axis=0), jnp.ones((64, 32), jnp.bfloat16)
    grads = jax.grad(lambda x: (x @ q).astype(jnp.float32).sum())(x)
    np.testing.assert_array_equal(grads, np.float32(4336).astype(jnp.bfloat16))


@pytest.mark.slow
def test_derivatives_of_any_order_and_none_for_the_weight():
    x, q = normal(32), lp.quantize(normal(32, 5), "int4", axis=0)
    w = np.asarray(q)
    assert_close(jax.hessian(lambda x: ((x @ q) ** 2).sum() / 2)(x), w @ w.T)
    assert not jax.grad(lambda q: (x @ q).sum(), allow_int=True)(q).scales.any()
    with jax.disable_jit():
        assert_close(x @ q, x @ w)


def test_vmap_over_either_operand():
    x, q = normal(4, 3, 32), lp.quantize(normal(3, 32, 5), "nvfp4", axis=1)
    w, first = np.asarray(q), jax.tree.map(lambda leaf: leaf[0], q)
    assert_close(jax.vmap(lp.matmul, (1, 0))(x, q), x.swapaxes(0, 1) @ w)
    assert_close(jax.vmap(lp.matmul, (1, None))(x, first), x.swapaxes(0, 1) @ w[0])
    assert_close(jax.vmap(lambda q: q.T @ x[0, 0])(q), x[0, 0] @ w)
    rows = jax.vmap(lambda row: lp.quantize(row, "fp8_block"))(x[0])
    want = np.stack([lp.quantize(row, "fp8_block") for row in x[0]]) @ w[0]
    assert_close(jax.vmap(lambda row: row @ first)(rows), want)


def test_a_transposed_weight_moves_no_bytes():
    q = lp.quantize(normal(2048, 2048), "mxfp8")
    for fn in (lambda x, q: x @ q.T, lambda x, q: jax.vmap(lambda row: row @ q.T)(x)):
        compiled = jax.jit(fn).lower(normal(2, 2048), q).compile()
        assert compiled.memory_analysis().temp_size_in_bytes < q.data.nbytes / 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda q: lp.dot_general(normal(8), q, ((0,), (0,))), "dimension_numbers must be"),
        (lambda q: lp.dot_general(normal(8), q, (((0,), (1,)), ((), ()))), r"\(8,\) and \(8, 4\)"),
        (lambda q: lp.dot_general(normal(8), q, (((0,), (2,)), ((), ()))), "distinct axes"),
        (lambda q: lp.dot_general(normal(8), q, (((0,), (0,)), ((), ())), None, "int32"), "float"),
        (lambda q: lp.dot_general(normal(8), normal(8), (((0,), (0,)), ((), ()))), "Quantized"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(lp.quantize(normal(8, 4), "int8"))


@pytest.mark.parametrize("wrap", [False, True])
def test_an_algorithm_follows_its_operands(wrap):
    """A CPU takes no such algorithm, so this reads the program for a GPU."""
    algorithm = jax.lax.DotAlgorithm(jnp.float8_e4m3fn, jnp.float8_e5m2, np.float32)
    fn = functools.partial(jnp.matmul if wrap else lp.matmul, precision=algorithm)
    export = jax.export.export(jax.jit(lp.quantized(fn) if wrap else fn), platforms=["cuda"])
    x, q = normal(64, 64), lp.quantize(normal(64, 64), "mxfp4")
    # The weight always ends up on the right.
    assert "lhs_precision_type = f8E4M3FN" in export(x, q).mlir_module()
    assert "lhs_precision_type = f8E5M2" in export(q, x).mlir_module()


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["int8", "mxfp4"])
@pytest.mark.parametrize("shape", [(256, 512), (1024, 512)], ids=["whole", "in tiles"])
def test_an_input_is_not_taken_for_an_earlier_one_at_its_address(scheme, shape):
    """As a CPU's large products do before JAX 0.8.2."""
    q = lp.quantize(normal(*shape), scheme)
    for w in (q, q.T):
        dense, (rows, columns) = np.asarray(w), w.shape
        for x in at_one_address(normal(512, rows), normal(512, rows, seed=1)):
            np.testing.assert_allclose(lp.matmul(x, w), x @ dense, atol=1e-3)
        for x in at_one_address(normal(columns, 512), normal(columns, 512, seed=1)):
            np.testing.assert_allclose(lp.matmul(w, x), dense @ x, atol=1e-3)
