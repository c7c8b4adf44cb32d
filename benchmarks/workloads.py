"""The work that is compared on accelerators, by their compilers' estimates or by the clock."""

import functools
import importlib.util
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import jaxlowp as lp
from jaxlowp.cli import demo
from jaxlowp.models import byte_model

import smollm

SIZE, FEW, MANY = 8192, 8, 4096
SCHEMES = ["mxfp4", "nvfp4", "int4", "mxfp8", "int8"]


class Call(NamedTuple):
    """A function, and one that makes its arguments from a key."""

    fn: Any
    make: Any
    donate: tuple = ()


class Row(NamedTuple):
    name: str
    ours: Call
    baseline_name: str
    baseline: Call
    qwix: Call | None = None


def _normal(key, rows=SIZE, dtype=jnp.bfloat16):
    return jax.random.normal(key, (rows, SIZE), dtype)


def _on_weight(fn, prepare=lambda w: w):
    return Call(fn, lambda key: (prepare(_normal(key)),))


def _product(rows, fn, prepare=lambda w: w):
    return Call(fn, lambda key: (_normal(key, rows), prepare(_normal(key))))


def _qwix_calls(scheme, axis):
    if importlib.util.find_spec("qwix") is None:
        return [None] * 4
    import qwix

    axis, block = axis % 2, lp.get_scheme(scheme).block
    tiles = {} if block == "axis" else {axis: block}
    pack = functools.partial(
        qwix.quantize, qtype=scheme, channelwise_axes=[1 - axis], tiled_axes=tiles
    )

    def times(x, q):
        return qwix.dot_general(x, q, (((1,), (axis,)), ((), ())))

    products = [_product(rows, times, pack) for rows in (FEW, MANY)]
    return _on_weight(pack), _on_weight(qwix.dequantize, pack), *products


def _adamw(wrap):
    tx = wrap(optax.adamw(1e-3))

    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    def make(key):
        params = jax.random.normal(key, (SIZE // 2, SIZE // 2))
        return params, tx.init(params), params[::-1]

    return Call(step, make, (0, 1))


def _layer(dot):
    def there_and_back(x, w, gradient):
        y, back = jax.vjp(lambda x, w: dot(x, w, (((1,), (0,)), ((), ()))), x, w)
        return y, back(gradient)

    return Call(there_and_back, lambda key: (_normal(key, MANY), _normal(key), _normal(key, MANY)))


def operations():
    """Calls on one bfloat16 matrix."""
    narrow = "narrowing", _on_weight(lambda w: (w.view(jnp.uint16) >> 8).astype(jnp.uint8))
    widen = "widening", _on_weight(lambda c: c.astype(jnp.uint16) << 8, narrow[1].fn)
    few, many = (("bfloat16", _product(rows, jnp.matmul)) for rows in (FEW, MANY))
    yield Row("encode e4m3", _on_weight(lambda w: lp.encode(w, "e4m3")), *narrow)
    for scheme in SCHEMES:
        for axis in (-2, -1):
            name, theirs = f"{scheme}, axis {axis}", _qwix_calls(scheme, axis)
            pack = functools.partial(lp.quantize, scheme=scheme, axis=axis)
            times = lp.matmul if axis == -2 else lambda x, q: x @ q.T
            yield Row(f"quantize {name}", _on_weight(pack), *narrow, theirs[0])
            yield Row(f"dequantize {name}", _on_weight(lp.dequantize, pack), *widen, theirs[1])
            yield Row(f"{FEW} rows @ {name}", _product(FEW, times, pack), *few, theirs[2])
            if axis == -2 and scheme in ("mxfp4", "int8"):
                yield Row(f"{MANY} rows @ {name}", _product(MANY, times, pack), *many, theirs[3])
    for scheme in ("int8", "fp8"):
        pack = functools.partial(lp.quantize, scheme=scheme, axis=0)
        both = _product(MANY, lambda x, q: lp.quantize(x, q.scheme) @ q, pack)
        yield Row(f"{MANY} {scheme} rows @ {scheme}", both, *many)
    yield Row(
        "fake_quantize mxfp4", _on_weight(lambda w: lp.fake_quantize(w, "mxfp4", axis=0)), *narrow
    )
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

    return Call(lp.quantized(smollm.scanned_logits), make)


def _demo_step(dtype):
    tx, step = demo.training(1500, dtype)

    def make(key):
        params, shape = byte_model.init(), (byte_model.BATCH, byte_model.CONTEXT + 1)
        return params, tx.init(params), jax.random.bits(key, shape, jnp.uint8)

    return Call(step, make, (0, 1))


def models():
    for scheme in ("mxfp4", "int8"):
        yield Row(f"SmolLM2, one token, {scheme}", _one_token(scheme), "bfloat16", _one_token(None))
    yield Row("the demo's step, float16", _demo_step("float16"), "bfloat16", _demo_step("bfloat16"))
