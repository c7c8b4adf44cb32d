import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlowp as lp

from helpers import ASYMMETRIC, normal


def assert_close(got, want):
    assert got.shape == want.shape
    np.testing.assert_allclose(got, want, atol=1e-3)


@pytest.fixture(autouse=True)
def full_precision():
    with jax.default_matmul_precision("highest"):
        yield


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
def test_neither_pass_holds_the_whole_weight(batch):
    x, q = normal(batch, 2048), lp.quantize(normal(2048, 2048, seed=1) / 45, "mxfp4", axis=0)
    compiled = jax.jit(jax.grad(lambda x, q: ((x @ q) ** 2).sum() / 2)).lower(x, q).compile()
    w = np.asarray(q, np.float64)
    assert_close(compiled(x, q), x @ w @ w.T)
    if jax.default_backend() == "cpu":
        assert compiled.memory_analysis().temp_size_in_bytes < 2048 * 2048
