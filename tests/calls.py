"""A call of every public function that can be jitted, on one float32 matrix."""

import jax
import jax.numpy as jnp
import optax

import jaxlowp as lp
from jaxlowp.analysis.audit.interpreter import collect_statistics
from jaxlowp.program.tracing import Invocation

from helpers import ASYMMETRIC, GGUF, MODES, PRESETS

KEY = jax.random.key(0)
FORMATS = ["bf16", "fp16", "e4m3", "e3m2", "e8m0", "int4", "nf4", "tf32", lp.FloatFormat(7, 23)]
OWN_FORMATS = [lp.posit(8), lp.fixed_point(12, 6), lp.FloatFormat(4, 3, subnormals=False)]
OWN_FORMATS += [lp.TableFormat("table", range(1 - count, 1 + count)) for count in (1, 4, 128)]
SCALER = lp.dynamic_loss_scale(optax.sgd(0.1))
SMALL_STATE = lp.quantize_state(optax.trace(0.9), "mxfp8")
ROUNDER = lp.stochastic_updates(KEY)


def layer(w, x):
    return jnp.tanh(x @ w).sum()


TRAINING = lp.scaled_training(layer, optax.sgd(0.1))


def audited(fn):
    """The part of an audit that runs on the device."""
    return lambda *args: collect_statistics(Invocation(args, {}, fn), lp.get_format("float16"))[0]


def codes(x):
    return x.astype(jnp.uint8)


def minifloats(x):
    a = lp.Minifloat.from_values(x, "e2m1")
    return (
        a + a,
        a * 0.1,
        a / a - 1,
        -a < abs(a),
        a[:8] @ a,
        a.mean(0),
        a.prod(1),
        a.max(),
        a.at[0].add(1),
    )


def own_format(x, fmt):
    drawn = lp.round_to(x, fmt, rounding="stochastic", key=KEY)
    return drawn, x[:8] @ lp.quantize(x, lp.Scheme(fmt, 32), axis=0)


def array_methods(x):
    q = lp.quantize(x, "mxfp4").astype(jnp.bfloat16)
    return q.T[codes(x)[0, :2]], q.at[codes(x)[0, 0]].set(x[0]), q.codes


def products(x):
    numbers = ((1,), (1,)), ((), ())
    pairs = [[lp.quantize(x, s)] * 2 for s in ("int8", "fp8")] + [(x[:8], lp.quantize(x, "int4"))]
    return [lp.dot_general(a, b, numbers) for a, b in pairs]


CALLS = {
    "encode": lambda x: [
        lp.encode(x, f, rounding=m) for f, m in zip(FORMATS, MODES * 2, strict=False)
    ],
    "decode": lambda x: [lp.decode(codes(x), f, scale=x[0]) for f in FORMATS],
    "round_to": lambda x: lp.round_to(x, "e2m1", scale=x[0], rounding="stochastic", key=KEY),
    "cast": lambda x: lp.cast(x, "e4m3", scale=x[0]),
    "to_int": lambda x: lp.to_int(x, "int32"),
    "pack": lambda x: [lp.pack(codes(x), bits) for bits in (4, 6)],
    "unpack": lambda x: [lp.unpack(codes(x), bits, 512) for bits in (4, 6)],
    "TableFormat": lambda x: [own_format(x, fmt) for fmt in OWN_FORMATS[2:]],
    "posit": lambda x: own_format(x, OWN_FORMATS[0]),
    "fixed_point": lambda x: own_format(x, OWN_FORMATS[1]),
    "Minifloat": minifloats,
    "quantize": lambda x: [lp.quantize(x, s) for s in (*PRESETS, *GGUF, ASYMMETRIC, "nvfp4:mse")],
    "dequantize": lambda x: [
        lp.dequantize(lp.quantize(x, s), jnp.bfloat16) for s in (*PRESETS, *GGUF)
    ],
    "QuantizedArray": array_methods,
    "quantize_tree": lambda x: lp.quantize_tree({"kernel": x}, "int8"),
    "dequantize_tree": lambda x: lp.dequantize_tree([lp.quantize(x, "int8")]),
    "fake_quantize": jax.grad(lambda x: (lp.fake_quantize(x, "mxfp4") ** 2).sum()),
    "matmul": lambda x: [lp.matmul(x[:8], lp.quantize(x, "mxfp4", axis=axis)) for axis in (0, 1)],
    "dot_general": products,
    "tensor_core_matmul": lambda x: [
        lp.tensor_core_matmul(v, v, x, chip="h100") for v in (x, x.astype(jnp.float8_e4m3fn))
    ],
    "gptq": lambda x: lp.gptq(x, x, "nvfp4", samples=999),
    "dynamic_loss_scale": lambda x: SCALER.update(x, SCALER.init(x)),
    "scale_loss": lambda x: lp.scale_loss(x, SCALER.init(x)),
    "scaled_value_and_grad": lambda x: lp.scaled_value_and_grad(jnp.sum, SCALER.init(x))(x),
    "loss_scale_stats": lambda x: lp.loss_scale_stats(SCALER.update(x, SCALER.init(x))[1]),
    "unless_skipped": lambda x: lp.unless_skipped(SCALER.init(x), x, -x),
    "Policy": lambda x: lp.Policy("bf16").cast_to_compute(x),
    "apply_updates": lambda x: lp.apply_updates(x.astype(jnp.bfloat16), x, key=KEY),
    "quantize_state": lambda x: SMALL_STATE.update(x, SMALL_STATE.init(x)),
    "quantized_dot_general": jax.grad(
        lambda x: lp.quantized_dot_general("nvfp4")(x, x, (((1,), (0,)), ((), ()))).sum()
    ),
    "stochastic_updates": lambda x: ROUNDER.update(x, ROUNDER.init(x), x.astype(jnp.bfloat16)),
    "share_loss_scale": lambda x: lp.share_loss_scale(SCALER.init(x), SCALER.init(x)),
    "scaled_training": lambda x: TRAINING.step(x, TRAINING.init(x), x),
    "quantize_model": lambda x: lp.quantize_model(layer, x, x, "mxfp4"),
    "quantized": lambda x: lp.quantized(layer, activations="int8")(
        lp.quantize(x, "int8", axis=0), x
    ),
    "quantization_aware": lambda x: [
        jax.grad(lp.quantization_aware(layer, recipe))(x, x) for recipe in ("int8", "fp8")
    ],
    "autocast": lambda x: jax.grad(lp.autocast(layer, "bfloat16"))(x, x),
    "simulate": lambda x: [
        jax.grad(lp.simulate(layer, "bf16"))(x, x),
        lp.simulate(layer, "e4m3", rounding="stochastic", accumulate="fp16", key=KEY)(x, x),
    ],
    "audit": lambda x: audited(jax.grad(layer))(x, x),
    "full_precision": lp.autocast(lambda x: lp.full_precision(layer)(x @ x, x), "bfloat16"),
}
ON_THE_HOST = {
    *("FloatFormat", "get_format", "Scheme", "get_scheme", "partition_specs", "nonfinite_leaves"),
    *(
        "JaxlowpWarning",
        "Chip",
        "sensitivity",
        "blame",
        "save",
        "load",
        "save_pretrained",
        "load_pretrained",
    ),
    *("quantize_calibrated", "compare", "plots", "verify", "Recipe", "explain", "choose_schemes"),
}
