"""Lets `jax.export` serialize functions that take or return our pytrees."""

import json
from collections.abc import Callable

import jax.numpy as jnp
from jax import export

from jaxlowp._types import Json
from jaxlowp.checkpoint.leaf_records import (
    format_from_json,
    format_to_json,
    scheme_from_json,
    scheme_to_json,
)
from jaxlowp.codec.minifloat import Minifloat
from jaxlowp.formats import get_format
from jaxlowp.quant.array import QuantizedArray


def register(*states: type) -> None:
    """Registers the arrays, and the given named tuples. Stored programs hold the names."""
    for state in states:
        export.register_namedtuple_serialization(state, serialized_name=f"jaxlowp.{state.__name__}")
    _register(
        QuantizedArray,
        lambda scheme, axis, dtype, padding: [scheme_to_json(scheme), axis, dtype.name, padding],
        lambda scheme, axis, name, padding: (
            scheme_from_json(scheme),
            axis,
            jnp.dtype(name),
            padding,
        ),
    )
    _register(
        Minifloat,
        lambda fmt, *settings: [format_to_json(fmt), *settings],
        lambda fmt, *settings: (get_format(format_from_json(fmt)), *settings),
    )


def _register(node: type, write: Callable[..., Json], read: Callable[..., tuple]) -> None:
    export.register_pytree_node_serialization(
        node,
        serialized_name=f"jaxlowp.{node.__name__}",
        serialize_auxdata=lambda fields: json.dumps(write(*fields)).encode(),
        deserialize_auxdata=lambda text: read(*json.loads(text)),
    )
