"""Warnings and reports name the user's own line and layer."""

import inspect
import operator

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxlowp as lp

from helpers import normal

X = normal(2, 64)


def line_of(fn, offset):
    return f"{__file__}:{inspect.getsourcelines(fn)[1] + offset}"


def elementwise(op):
    def method(self, other):
        return Vector(op(self.x, other.x))

    return method


class Vector:
    def __init__(self, x):
        self.x = x

    def __add__(self, other):
        return self._combine(other, lambda a, b: a + b)

    def _combine(self, other, op):
        return Vector(jax.tree.map(op, self.x, other.x))

    __mul__ = elementwise(operator.mul)


def _helper(x):
    return jnp.sin(x)


def overloaded(x):
    v = Vector(x) + Vector(x)
    v = v * v
    v = operator.add(v, v)
    return _helper(v.x) + 1


def test_overloaded_operators_are_passed_over():
    want = [
        *(line_of(overloaded, n) for n in (1, 2, 3)),
        line_of(_helper, 1),
        line_of(overloaded, 4),
    ]
    assert [row["where"] for row in lp.audit(overloaded)(X).operations] == want


def test_layers_keep_any_name(standard_promotion):
    names = ["body", "cond", "while", "checkpoint", "conv_transpose(3x3)"]

    def fn(p, x):
        for name in names:
            with jax.named_scope(name):
                x = lp.full_precision(jnp.dot)(x, p["w"])
        return x

    rows = lp.audit(fn)({"w": normal(64, 64)}, X).operations
    assert [(row["scope"], row["backward"]) for row in rows] == [(name, False) for name in names]
    assert {row["parameter"] for row in rows} == {"argument 0/w"}


class Normalized(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.WeightNorm(nn.Dense(8))(x)


def test_explain_passes_over_flax(standard_promotion):
    params = jax.eval_shape(Normalized().init, jax.random.key(0), X)
    (row,) = lp.explain(Normalized().apply, params, X).rows
    assert row["stays_float"].endswith(line_of(Normalized, 3))


@pytest.mark.parametrize(
    "call",
    [
        lambda: jax.jit(jax.grad(lp.autocast(jnp.sin, "bf16")))(1.0),
        lambda: lp.fake_quantize({"w": X}, {"typo": "int8"}),
        lambda: optax.chain(lp.quantize_state(optax.sgd(1), "int8", skip="typo")).init(X),
    ],
    ids=["under jit", "nested", "in a chain"],
)
def test_a_warning_names_the_callers_line(call):
    with pytest.warns(lp.JaxlowpWarning) as seen:
        call()
    assert {f"{w.filename}:{w.lineno}" for w in seen} == {line_of(call, 0)}


def test_leaves_of_one_name_are_told_apart():
    tree = {"w": lp.quantize(normal(64, 64), "int8")}
    fn = lp.quantized(lambda a, b: jnp.sin(a["w"]) + jnp.cos(b["w"]))
    with pytest.warns(lp.JaxlowpWarning, match=r"argument 0/w \(sin.*argument 1/w \(cos"):
        jax.eval_shape(fn, tree, tree)


def test_a_mask_is_a_constant_and_no_result():
    def fn(x):
        masked = jnp.where(x > 1, x, -1e9) + 1
        return masked, x * -1e4 * 1e34

    rows = lp.audit(fn)(np.float32([1, 2])).operations
    assert [row["overflow"] for row in rows] == [0, 0, 0, 1]
    assert rows[-1]["largest"] == np.float32(2e38)
    for name, least in {"float16": -65504, "e4m3": -448, "bfloat16": -998244352}.items():
        assert lp.simulate(lambda x: jnp.where(x > 1, x, -1e9), name)(jnp.ones(1)) == least
