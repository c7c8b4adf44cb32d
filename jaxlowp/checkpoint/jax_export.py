"""Lets `jax.export` serialize functions that take or return our pytrees."""

import json
from collections.abc import Callable

import jax.numpy as jnp
from jax import export

from jaxlowp._types import Json
from jaxlowp.checkpoint import leaf_records as records
from jaxlowp.codec.minifloat import Minifloat
from jaxlowp.formats.names import get_format
from jaxlowp.quant.array import QuantizedArray


def register(*states: type) -> None:
    """Registers the arrays, and the given named tuples. Stored programs hold the names."""
    for state in states:
        export.register_namedtuple_serialization(state, serialized_name=f"jaxlowp.{state.__name__}")
    _register(
        QuantizedArray,
        lambda scheme, axis, dtype, pad: [records.scheme_to_json(scheme), axis, dtype.name, pad],
        lambda text, axis, name, pad: (records.scheme_from_json(text), axis, jnp.dtype(name), pad),
    )
    _register(
        Minifloat,
        lambda fmt, *settings: [records.format_to_json(fmt), *settings],
        lambda fmt, *settings: (get_format(records.format_from_json(fmt)), *settings),
    )


def _register(node: type, write: Callable[..., Json], read: Callable[..., tuple]) -> None:
    export.register_pytree_node_serialization(
        node,
        serialized_name=f"jaxlowp.{node.__name__}",
        serialize_auxdata=lambda fields: json.dumps(write(*fields)).encode(),
        deserialize_auxdata=lambda text: read(*json.loads(text)),
    )
