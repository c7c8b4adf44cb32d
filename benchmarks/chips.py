"""Compiles for a TPU or GPU that is only described to XLA. Run it under `.ci/offline`."""

import dataclasses
import functools
import os
import socket

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, Mesh

TPUS = ["v5e", "v6e"]
# Name, compute capability, multiprocessors, KiB shared in each, GHz, GB/s, MiB of L2, and GiB.
GPUS = {
    "t4": ("Tesla T4", (7, 5), 40, 64, 1.59, 320, 4, 15),
    "a100": ("NVIDIA A100-SXM4-40GB", (8, 0), 108, 164, 1.41, 1555, 40, 40),
    "l4": ("NVIDIA L4", (8, 9), 58, 100, 2.04, 300, 48, 22),
    "h100": ("NVIDIA H100 80GB HBM3", (9, 0), 132, 228, 1.98, 3352, 50, 79),
}


def _gpu_config(name, capability, cores, shared, clock, bandwidth, cache, memory):
    facts = {
        "core_count": cores,
        "fpus_per_core": 128 if capability >= (8, 6) else 64,
        "clock_rate_ghz": clock,
        "memory_bandwidth": bandwidth * 10**9,
        "l2_cache_size": cache << 20,
        "device_memory_size": memory << 30,
        "shared_memory_per_block": 48 << 10,
        "shared_memory_per_core": shared << 10,
        "shared_memory_per_block_optin": (shared - (capability >= (8, 0))) << 10,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": {(7, 5): 1024, (8, 9): 1536}.get(capability, 2048),
        "registers_per_core_limit": 1 << 16,
        "registers_per_block_limit": 1 << 16,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 65535,
        "block_dim_limit_z": 65535,
        "cuda_compute_capability": "{{ major: {} minor: {} }}".format(*capability),
    }
    listed = " ".join(f"{key}: {value}" for key, value in facts.items())
    return (
        f'platform_name: "CUDA" device_description_str: "{name}" gpu_device_info {{ {listed} }} '
        "dnn_version_info { major: 9 minor: 10 } runtime_version { major: 12 minor: 8 }"
    )


@functools.cache
def devices(chip):
    """Four of a chip."""
    interfaces = {name for _, name in socket.if_nameindex()}
    if os.environ.get("TPU_SKIP_MDS_QUERY") != "1" or any(
        n[:2] in ("et", "en", "wl") for n in interfaces
    ):
        raise RuntimeError("Run this under .ci/offline, or libtpu will query the network.")
    if chip in TPUS:
        return topologies.get_topology_desc(f"{chip}:2x2", "tpu").devices
    config = _gpu_config(*GPUS[chip])
    return topologies.get_topology_desc("", "cuda", target_config=config, topology="1x1x4").devices


def mesh(chip, count=1, kind="Auto"):
    return Mesh(np.array(devices(chip)[:count]), ("d",), axis_types=(getattr(AxisType, kind),))


def _on(mesh, **facts):
    device = AbstractDevice(**{f.name: facts[f.name] for f in dataclasses.fields(AbstractDevice)})
    abstract = AbstractMesh(mesh.axis_sizes, ("d",), mesh.axis_types, abstract_device=device)
    return jax.sharding.use_abstract_mesh(abstract)


def described(chip, mesh):
    """A context in which traced code knows which chip it is for."""
    device, cores = devices(chip)[0], 1 if chip in TPUS else GPUS[chip][2]
    return _on(mesh, device_kind=device.device_kind, num_cores=cores, platform=device.platform)


def lower_for_v5e(fn, *args):
    """The program with its kernels, as the compiler would get it. This needs no libtpu."""
    one = AbstractMesh((1,), ("d",), (AxisType.Auto,))
    with _on(one, device_kind="TPU v5 lite", num_cores=1, platform="tpu"):
        return jax.jit(fn).trace(*args).lower(lowering_platforms=("tpu",))


def placed(tree, sharding):
    """Stand-ins for the arrays of a tree, with one sharding or a tree of them."""
    if isinstance(sharding, jax.NamedSharding):
        sharding = jax.tree.map(lambda _: sharding, tree)
    return jax.tree.map(
        lambda x, s: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=s), tree, sharding
    )


def compile_for(chip, fn, *args, donate=()):
    """The traced and the compiled function, for one chip."""
    one = mesh(chip)
    with described(chip, one):
        traced = jax.jit(fn, donate_argnums=donate).trace(
            *placed(args, jax.NamedSharding(one, jax.P()))
        )
        return traced, traced.lower().compile()
