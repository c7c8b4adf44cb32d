"""Users' formats beside a narrowing pass, softposit and APyTypes, if those are installed."""

import functools

import jax.numpy as jnp
import numpy as np
from speed import narrow, normal

import jaxlowp as lp
from jaxlowp.analysis.verify import device_name

from timing import Job, Results, installed

FEW = 1 << 15  # values for softposit, which converts one at a time


def quantiles(count):
    sample = np.random.default_rng(1).standard_normal(1 << 22)
    return lp.TableFormat(
        f"table of {count}", np.quantile(sample, (np.arange(count) + 0.5) / count)
    )


def main():
    x, results = normal(4096, 4096), Results(f"Users' formats on {device_name()}")
    formats = [lp.posit(8), lp.posit(16), lp.fixed_point(8, 4), lp.fixed_point(16, 8)]
    formats += [lp.FloatFormat(4, 3, subnormals=False), *map(quantiles, (3, 16, 32, 256, 65536))]
    floors = Job(narrow, x), Job(lambda x: (x.view(jnp.uint32) >> 16).astype(jnp.uint16), x)
    for fmt in formats:
        job = Job(functools.partial(lp.encode, fmt=fmt), x)
        results.add(f"encode {fmt.name}", job, "narrowing", floors[fmt.bits > 8])
    if installed("softposit"):
        import softposit

        few = np.asarray(x).ravel()[:FEW]
        theirs = Job(
            lambda values: list(map(softposit.convertDoubleToP16, values)),
            few.tolist(),
            on_host=True,
        )
        ours = Job(functools.partial(lp.encode, fmt=lp.posit(16, 1)), jnp.asarray(few))
        results.add(f"encode {FEW} as posit16_es1", ours, "softposit", theirs)
    if installed("apytypes"):
        from apytypes import APyFixedArray

        theirs = Job(lambda v: APyFixedArray.from_array(v, 8, 8), np.array(x), on_host=True)
        ours = Job(functools.partial(lp.encode, fmt=lp.fixed_point(16, 8)), x)
        results.add("encode fixed16_8, again", ours, "APyTypes", theirs)
    print(results.table())


if __name__ == "__main__":
    main()
