"""The work that is compared on accelerators, by their compilers' estimates or by the clock."""

import functools
import importlib.util
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

import jaxlowp as lp
from jaxlowp.analysis import bench
from jaxlowp.analysis.bench import FEW, SCHEMES, TimedCall
from jaxlowp.cli import _byte_model as byte_model
from jaxlowp.cli import demo

import smollm

SIZE, MANY = 8192, 4096
ON = bench.CallFactory(SIZE)


class Row(NamedTuple):
    name: str
    ours: TimedCall
    baseline_name: str
    baseline: TimedCall
    qwix: TimedCall | None = None


def _qwix_calls(scheme, axis):
    if importlib.util.find_spec("qwix") is None:
        return {}
    import qwix

    axis, block = axis % 2, lp.get_scheme(scheme).block
    tiles = {} if block == "axis" else {axis: block}
    pack = functools.partial(
        qwix.quantize, qtype=scheme, channelwise_axes=[1 - axis], tiled_axes=tiles
    )

    def times(x, q):
        return qwix.dot_general(x, q, (((1,), (axis,)), ((), ())))

    products = {f"{rows} rows @": ON.product(rows, times, pack) for rows in (FEW, MANY)}
    return {"quantize": ON.alone(pack), "dequantize": ON.alone(qwix.dequantize, pack), **products}


def _adamw(wrap):
    tx = wrap(optax.adamw(1e-3))

    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    def make(key):
        params = jax.random.normal(key, (SIZE // 2, SIZE // 2))
        return params, tx.init(params), params[::-1]

    return TimedCall(step, make, (0, 1))


def _layer(dot):
    def there_and_back(x, w, gradient):
        y, back = jax.vjp(lambda x, w: dot(x, w, (((1,), (0,)), ((), ()))), x, w)
        return y, back(gradient)

    return TimedCall(
        there_and_back, lambda key: (ON.normal(key, MANY), ON.normal(key), ON.normal(key, MANY))
    )


def operations():
    """Calls on one bfloat16 matrix."""
    theirs = {
        f"{work} {scheme}, axis {axis}": call
        for scheme in SCHEMES
        for axis in (-2, -1)
        for work, call in _qwix_calls(scheme, axis).items()
    }
    rows = [Row(*row, theirs.get(row.name)) for row in bench.operations(SIZE)]
    yield from rows
    fake = ON.alone(lambda w: lp.fake_quantize(w, "mxfp4", axis=0))
    yield rows[0]._replace(name="fake_quantize mxfp4", ours=fake)  # beside the same narrowing
    for recipe in ("int8", "fp8"):
        layer = _layer(lp.quantized_dot_general(recipe))
        yield Row(
            f"a layer's three products, {recipe}", layer, "bfloat16", _layer(jax.lax.dot_general)
        )
    small = _adamw(lambda tx: lp.quantize_state(tx, "mxfp8"))
    yield Row("AdamW with mxfp8 state", small, "AdamW", _adamw(lambda tx: tx))


def _one_token(scheme):
    def make(key):
        params = smollm.random_parameters(key, jnp.bfloat16)
        return lp.quantize_tree(params, {"_proj": scheme}), jnp.ones((1, 1), jnp.int32)

    return TimedCall(lp.quantized(smollm.scanned_logits) if scheme else smollm.scanned_logits, make)


def _demo_step(dtype):
    tx, step = demo.training(1500, dtype)

    def make(key):
        params, shape = byte_model.init(), (byte_model.BATCH, byte_model.CONTEXT + 1)
        return params, tx.init(params), jax.random.bits(key, shape, jnp.uint8)

    return TimedCall(step, make, (0, 1))


def models():
    for scheme in ("mxfp4", "int8"):
        yield Row(f"SmolLM2, one token, {scheme}", _one_token(scheme), "bfloat16", _one_token(None))
    yield Row("the demo's step, float16", _demo_step("float16"), "bfloat16", _demo_step("bfloat16"))
