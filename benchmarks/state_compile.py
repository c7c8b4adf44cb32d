"""What it costs to compile an optimizer's step with quantized state, beside Adam's.

python benchmarks/state_compile.py --leaves 30 300
"""

import argparse
import time

import jax
import jax.numpy as jnp
import optax

import jaxlowp as lp
from jaxlowp._display import Table

LAYER = [(256, 256), (256, 1024), (1024, 256), (256,), (1024,)]
MODELS = {
    "repeated": lambda i: LAYER[i % len(LAYER)],
    "all different": lambda i: (64 + i, 256) if i % 2 else (256 + 32 * i,),
}


def compile_seconds(tx, params):
    """The processor's time, on all threads, to trace, lower and compile a step."""

    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    state = jax.eval_shape(tx.init, params)
    jax.clear_caches()
    start = time.process_time()
    jax.jit(step, donate_argnums=(0, 1)).lower(params, state, params).compile()
    return time.process_time() - start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--leaves", type=int, nargs="+", default=[30, 300])
    parser.add_argument("--schemes", nargs="+", default=["mxfp8", "int8"])
    parser.add_argument("--shapes", nargs="+", default=list(MODELS), choices=MODELS)
    options, adam, rows = parser.parse_args(), optax.adam(1e-3), []
    jax.config.update("jax_enable_compilation_cache", False)
    compile_seconds(adam, jax.ShapeDtypeStruct((8,), jnp.float32))  # starts the compiler
    for shapes in options.shapes:
        for count in options.leaves:
            params = [jax.ShapeDtypeStruct(MODELS[shapes](i), jnp.float32) for i in range(count)]
            base = compile_seconds(adam, params)
            for scheme in options.schemes:
                ours = compile_seconds(lp.quantize_state(adam, scheme), params)
                times = f"{ours:.1f}", f"{base:.1f}", f"{ours / base:.1f}×"
                rows.append([shapes, scheme, str(count), *times])
    columns = ["shapes", "state", "leaves", "CPU s", "Adam's CPU s", "time"]
    print(Table(f"Compiling a step on {jax.default_backend()}", columns, rows, labels=2))
