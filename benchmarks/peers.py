"""Encoding and quantizing beside the other libraries that are installed, all in one run.

Ours, `astype` and qwix are jitted on the default device. The others run eagerly on the host.
"""

import argparse
import functools

import jax.numpy as jnp
import numpy as np

import jaxlowp as lp
from jaxlowp._display import Table
from jaxlowp.analysis.verify import device_name

from timing import Job, installed, race

SIZE, ROUNDS = 4096, 7
DTYPES = {"e4m3": jnp.float8_e4m3fn, "e2m1": jnp.float4_e2m1fn}
SCHEMES = "mxfp8", "mxfp4", "nvfp4", "int4", "int8"


def on_host(fn, *args):
    return Job(fn, *args, on_host=True)


def jobs(host):
    """For each piece of work, each library's way to do it."""
    x = jnp.asarray(host)
    for name, dtype in DTYPES.items():
        yield f"encode {name}", "jaxlowp", Job(functools.partial(lp.encode, fmt=name), x)
        yield f"encode {name}", "astype", Job(functools.partial(jnp.asarray, dtype=dtype), x)
        yield f"encode {name}", "ml_dtypes", on_host(host.astype, dtype)
    for name in SCHEMES:
        yield f"quantize {name}", "jaxlowp", Job(functools.partial(lp.quantize, scheme=name), x)
    if installed("qwix"):
        import qwix

        for name in SCHEMES:
            block = lp.get_scheme(name).block
            axes = {"channelwise_axes": [0], "tiled_axes": {} if block == "axis" else {1: block}}
            yield (
                f"quantize {name}",
                "qwix",
                Job(functools.partial(qwix.quantize, qtype=name, **axes), x),
            )
    if installed("torchao"):
        import torch
        from torchao.prototype.mx_formats.mx_tensor import to_mx
        from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize

        def nvfp4(t):
            return nvfp4_quantize(t, 16, t.abs().max() / (6 * 448))

        tensor = torch.tensor(host)
        yield "encode e4m3", "PyTorch", on_host(tensor.to, torch.float8_e4m3fn)
        yield "quantize mxfp8", "torchao", on_host(to_mx, tensor, torch.float8_e4m3fn, 32)
        yield "quantize mxfp4", "torchao", on_host(to_mx, tensor, torch.float4_e2m1fn_x2, 32)
        yield "quantize nvfp4", "torchao", on_host(nvfp4, tensor)


def plot(times, file):
    import matplotlib.pyplot as plt

    figure, ax = plt.subplots(figsize=(8, 5.2), layout="constrained")
    row, middles = 0, []
    for own in times.values():
        middles.append(row + (len(own) - 1) / 2)
        for library, ms in own.items():
            color = "C0" if library == "jaxlowp" else "0.7"
            ratio = "" if library == "jaxlowp" else f", {ms / own['jaxlowp']:.1f}×"
            ax.bar_label(ax.barh(row, ms, color=color), [library + ratio], padding=3, fontsize=9)
            row += 1
        row += 0.8
    ax.set_yticks(middles, list(times))
    ax.set(
        xlabel="milliseconds (less is better)", title=f"{SIZE} × {SIZE} float32 on {device_name()}"
    )
    ax.margins(x=0.2, y=0.01)
    ax.invert_yaxis()
    ax.spines[["top", "right"]].set_visible(False)
    figure.savefig(file, dpi=100)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", metavar="FILE")
    args = parser.parse_args()
    works, libraries, calls = zip(
        *jobs(np.random.default_rng(0).standard_normal((SIZE, SIZE), np.float32)), strict=True
    )
    times = {work: {} for work in works}
    for work, library, timing in zip(works, libraries, race(*calls, rounds=ROUNDS), strict=True):
        times[work][library] = 1000 * timing.seconds
    columns = list(dict.fromkeys(libraries))
    rows = [
        [work, *(f"{own[c]:.1f}" if c in own else "" for c in columns)]
        for work, own in times.items()
    ]
    print(Table(f"Milliseconds on {device_name()}", ["work", *columns], rows))
    if args.plot:
        plot(times, args.plot)
