"""What it costs to compile a step with 8-bit state, and a W8A8 ResNet-50, beside float32."""

import argparse
import resource
import sys
import time

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import jaxlowp as lp
from jaxlowp._display import Table

LAYER = [(256, 256), (256, 1024), (1024, 256), (256,), (1024,)]
SHAPES = {
    "repeated": lambda i: LAYER[i % len(LAYER)],
    "all different": lambda i: (64 + i, 256) if i % 2 else (256 + 32 * i,),
}


class ResNet50(nn.Module):
    @nn.compact
    def __call__(self, x):
        def layer(x, width, size=1, stride=1):
            y = nn.Conv(width, (size, size), stride, use_bias=False)(x)
            return nn.BatchNorm(use_running_average=True)(y)

        x = nn.max_pool(nn.relu(layer(x, 64, 7, 2)), (3, 3), (2, 2), "SAME")
        for stage, blocks in enumerate([3, 4, 6, 3]):
            for i in range(blocks):
                width, stride = 64 << stage, 2 if stage and not i else 1
                y = nn.relu(layer(nn.relu(layer(x, width)), width, 3, stride))
                x = nn.relu(layer(y, 4 * width) + (x if i else layer(x, 4 * width, 1, stride)))
        return nn.Dense(1000)(x.mean((1, 2)))


def compile_seconds(fn, *args, donate=()):
    """The processor's time, on all threads, to trace, lower and compile."""
    jax.clear_caches()
    start = time.process_time()
    jax.jit(fn, donate_argnums=donate).lower(*args).compile()
    return time.process_time() - start


def step_seconds(tx, params):
    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return compile_seconds(step, params, jax.eval_shape(tx.init, params), params, donate=(0, 1))


def row(work, ours, baseline):
    unit = 1e9 if sys.platform == "darwin" else 1e6
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit
    return [work, f"{ours:.1f}", f"{baseline:.1f}", f"{ours / baseline:.1f}×", f"{peak:.2f}"]


def resnet():
    model, x = ResNet50(), jax.ShapeDtypeStruct((1, 224, 224, 3), jnp.float32)
    params = jax.eval_shape(model.init, jax.random.key(0), x)
    small = jax.eval_shape(lambda p, x: lp.quantize_model(model.apply, p, x, "int8"), params, x)
    ours = compile_seconds(lp.quantized(model.apply, activations="int8"), small, x)
    return row("W8A8 ResNet-50", ours, compile_seconds(model.apply, params, x))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--leaves", type=int, nargs="+", default=[30, 300])
    parser.add_argument("--schemes", nargs="+", default=["mxfp8", "int8"])
    parser.add_argument("--shapes", default="repeated", choices=SHAPES)
    options, adam = parser.parse_args(), optax.adam(1e-3)
    jax.config.update("jax_enable_compilation_cache", False)
    compile_seconds(jnp.sin, 1.0)  # starts the compiler
    rows = [resnet()]
    for count in options.leaves:
        params = [jax.ShapeDtypeStruct(SHAPES[options.shapes](i), "float32") for i in range(count)]
        base = step_seconds(adam, params)
        for scheme in options.schemes:
            ours = step_seconds(lp.quantize_state(adam, scheme), params)
            rows.append(row(f"Adam with {scheme} state, {count} leaves", ours, base))
    columns = ["work", "CPU s", "float32's", "time", "peak GB so far"]
    print(Table(f"Compiling on {jax.default_backend()}", columns, rows))
