"""Weights that inference engines fuse into one matmul, and the tensor scale they must share."""

import re
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp

from jaxlowp.quant.scheme import Scheme

# Engines multiply by these siblings at once, under one tensor scale.
FUSED = (
    ("q_proj", "k_proj", "v_proj", "b_proj", "f_a_proj"),
    ("query", "key", "value"),
    ("wq", "wk", "wv"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa", "kv_proj"),
    ("wq_a", "wkv_a_with_mqa", "wkv"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)
_FAMILIES = {member: family for family in FUSED for member in family}
_NAME = re.compile(r"(.*?)([^./]+)([./](?:weight|kernel))?", re.DOTALL)


def fused_groups(names: Iterable[str]) -> list[list[str]]:
    """Each set of two or more siblings. Dots or slashes join the parts of a name."""
    groups: dict[tuple, list[str]] = {}
    for name in names:
        if (parts := _NAME.fullmatch(name)) and parts[2] in _FAMILIES:
            groups.setdefault((parts[1], _FAMILIES[parts[2]]), []).append(name)
    return [group for group in groups.values() if len(group) > 1]


def shared_tensor_scale(scales: Sequence[jax.Array], scheme: Scheme) -> jax.Array:
    """The tensor scale under which no sibling is clipped."""
    stacked = jnp.stack(scales)
    return stacked.max(0) if scheme.tensor_scale == "multiply" else stacked.min(0)
