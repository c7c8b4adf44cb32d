"""Follows each weight through a program, up to the matmul or lookup that uses it."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.layout import Format
from jax.export import is_symbolic_dim
from jax.extend.core import JaxprEqn, Var

from jaxlowp._jax.jaxprs import bind_equation, operand_types, operation_name, result_types
from jaxlowp._jax.names import PRODUCTS
from jaxlowp._types import ArrayType, Mesh, Tree
from jaxlowp.codec.dtypes import at_least_float32, is_float
from jaxlowp.ops.meshes import (
    call_with_out_sharding,
    shard_count,
    sharding_for_leaf,
    with_out_types,
)
from jaxlowp.ops.products.shards import Shard
from jaxlowp.ops.specs import partition_specs
from jaxlowp.program.sites import Site
from jaxlowp.quant import views
from jaxlowp.quant.array import QuantizedArray
from jaxlowp.transform.core.boxes import Value
from jaxlowp.transform.core.interpreter import Interpreter
from jaxlowp.transform.core.notes import FloatFallback, WeightUse, of_kind
from jaxlowp.transform.weights.box import Weight, is_weight, move_packed, move_sources, times
from jaxlowp.transform.weights.moves import (
    Move,
    Reshape,
    Slice,
    Take,
    Transpose,
    as_moves,
    is_static,
    move_array,
)

_SHARDINGS = {"sharding_constraint": "sharding"}
_SHARDINGS |= dict.fromkeys(["reshard", "mesh_cast"], "dst_sharding")
# In a loop, indexing an array longer than this is a table lookup, not a stack of biases.
_MOST_LAYERS = 128
_BIAS_OPERATIONS = {"add", "add_any", "sub", "mul", "div", "max", "min", "select_n", "concatenate"}


@dataclasses.dataclass(frozen=True)
class WeightFollower(Interpreter):
    """Carries `Weight`s through rearrangements, casts, concatenations and scalar factors.

    A subclass decides what a matmul does with them.

    Attributes:
        activations: The variables that derive from a layer's output. A weight that is combined with
            one of them elementwise is a bias.
        matrices: The variables computed from weights alone, such as LoRA's `a @ b`. A weight that
            is combined with one of them is not a bias.
    """

    activations: set[Var] = dataclasses.field(default_factory=set, compare=False, kw_only=True)
    matrices: set[Var] = dataclasses.field(default_factory=set, compare=False, kw_only=True)

    def product(self, eqn: JaxprEqn, inputs: list[Value]) -> Sequence[Value] | None:
        """Computes a matmul, ragged matmul or convolution. Its weights have no pending factor."""
        raise NotImplementedError

    def applies_to(self, eqn: JaxprEqn, inputs: list[Value]) -> bool:
        return any(map(is_weight, inputs))

    def equation(self, eqn: JaxprEqn, inputs: list[Value]) -> Sequence[Value]:
        combines = operation_name(eqn) in _BIAS_OPERATIONS and len(inputs) > 1
        if combines and all(map(is_weight, inputs)):
            self.matrices.update(var for var in eqn.invars if isinstance(var, Var))
        start = len(self.notes)
        outputs = super().equation(eqn, inputs)
        uses = {note.gives_activations for note in of_kind(self.notes[start:], WeightUse)}
        for var, x in zip(eqn.outvars, outputs, strict=True):
            if is_weight(x):
                continue
            if True in uses or _reads(eqn, self.activations):
                self.activations.add(var)
            elif uses or _reads(eqn, self.matrices):
                self.matrices.add(var)
        return outputs

    def apply(self, eqn: JaxprEqn, inputs: list[Value]) -> Sequence[Value] | None:
        match operation_name(eqn):
            case name if name in PRODUCTS:
                return self._scaled_product(eqn, inputs)
            case "concatenate" | "stack":
                return self._joined(eqn, inputs)
            case "mul" | "div" | "neg":
                return self._scaled(eqn, inputs)
            case "optimization_barrier":
                leaves, structure = jax.tree.flatten(inputs)
                return jax.tree.unflatten(structure, bind_equation(eqn, *leaves))
            case "device_put" if len(inputs) > 1:
                return self.call(functools.partial(_put_each, eqn), *inputs)
        return self._moved(eqn, *inputs)

    def note_use(
        self, w: Weight, kind: str, *groups: Sequence[int], alone: bool = True, operands: str = ""
    ) -> None:
        """Records a use of `w`. `groups` lists the axes that suit its blocks, the best first."""
        for source in w.sources:
            axes = sum((w.origins_of(source, group) for group in groups), ())
            self.notes.append(WeightUse(source.leaf, kind, axes, alone, operands, w.spared))

    def unbox(self, x: Value, eqn: JaxprEqn | None) -> Value:
        if not is_weight(x):
            return x
        self._note_fallback(x, eqn)
        return (x.replace(packed=None, pending=()) if x.updated else x).values()

    def decoded(self, w: Weight, eqn: JaxprEqn) -> Weight:
        """Decodes `w` and applies its factor. It stays a `Weight`, so its recipe still applies."""
        if w.packed is None:
            return w.replace(floats=w.values(), factor=None)
        self._note_fallback(w, eqn)
        return w.replace(floats=w.values(), packed=None, factor=None)

    def repacked(
        self, w: Weight, change: Callable[..., QuantizedArray | None], eqn: JaxprEqn
    ) -> Weight:
        """Restates the packed values with `change`, or decodes them if that returns None."""
        if w.packed is None:
            return w
        packed = change(w.packed)
        return self.decoded(w, eqn) if packed is None else w.replace(packed=packed)

    def sliceable(self, x: Value, eqn: JaxprEqn) -> Value:
        if not is_weight(x):
            return x
        if (x := self.repacked(x.replace(shard=None), views.sliceable, eqn)).factor is None:
            return x
        return x.replace(factor=lax.broadcast(x.factor, x.type.shape[:1]))

    def stackable(self, x: Value, eqn: JaxprEqn) -> Value:
        if not is_weight(x := self.for_custom_rule(x, eqn)) or x.type.ndim >= 2:
            return x
        # Stacked vectors would look like one matrix to a tensor scale or a tile.
        return self.repacked(x, views.with_local_scales, eqn)

    def shardable(self, x: Value, spec: jax.P, mesh: Mesh, eqn: JaxprEqn) -> tuple[Value, Tree]:
        if not is_weight(x):
            return x, spec
        x = x.replace(shard=None)
        for axis, (names, size) in enumerate(zip(spec, x.type.shape, strict=False)):
            if names:
                step = size // shard_count(mesh, names)
                x = self.repacked(x, functools.partial(views.cuttable, axis=axis, step=step), eqn)
        return x, x.replace(
            floats=None if x.floats is None else spec,
            packed=None if x.packed is None else partition_specs(x.packed, spec),
            factor=None if x.factor is None else jax.P(),
        )

    def for_custom_rule(self, x: Value, eqn: JaxprEqn) -> Value:
        if not is_weight(x):
            return x
        return x.replace(shard=None) if x.factor is None else self.decoded(x, eqn)

    def _note_fallback(self, w: Weight, eqn: JaxprEqn | None) -> None:
        shape = w.type.shape
        position = (operation_name(eqn), Site.of(eqn)) if eqn else ("a result", Site())
        for source in w.sources:
            origins = source.along(len(shape))
            as_bias = sum(bool(own) and n > 1 for n, own in zip(shape, origins, strict=True)) < 2
            if eqn and operation_name(eqn) in _BIAS_OPERATIONS:
                grows = operation_name(eqn) != "concatenate" and result_types(eqn)[0].shape != shape
                repeated = (grows or not all(origins)) and not _reads(eqn, self.matrices)
                as_bias = as_bias or repeated or _reads(eqn, self.activations)
            decoded = w.packed is not None
            self.notes.append(FloatFallback(*position, source.leaf, shape, decoded, as_bias))

    def _scaled_product(self, eqn: JaxprEqn, inputs: list[Value]) -> Sequence[Value] | None:
        """Multiplies without the weights' scalar factors, and applies those to the result."""
        bare = [x.replace(factor=None) if is_weight(x) else x for x in inputs]
        if not are_floats(eqn) or (outputs := self.product(eqn, bare)) is None:
            return None
        return [functools.reduce(times, (x.factor for x in inputs if is_weight(x)), outputs[0])]

    def _scaled(self, eqn: JaxprEqn, inputs: list[Value]) -> list[Weight] | None:
        name, like = operation_name(eqn), result_types(eqn)[0]
        w, *others = inputs[::-1] if name == "mul" and not is_weight(inputs[0]) else inputs
        if not is_weight(w) or (w.type.shape, w.dtype) != (like.shape, like.dtype):
            return None
        if any(is_weight(x) or math.prod(jnp.shape(x)) != 1 for x in others):
            return None
        scalar = jnp.asarray(others[0] if others else -1, at_least_float32(w.dtype))
        scalar = 1 / scalar.reshape(()) if name == "div" else scalar.reshape(())
        w = w.replace(factor=times(scalar, w.factor), untouched=False)
        # Without the factor, a product could overflow float16.
        return [self.decoded(w, eqn) if w.dtype == np.float16 else w]

    def _joined(self, eqn: JaxprEqn, parts: list[Value]) -> list[Weight] | None:
        """Concatenates weights. With a plain array among the parts, the result is not followed."""
        like = result_types(eqn)[0]
        if not all(map(is_weight, parts)) or is_symbolic_dim(like.size):
            return None
        if len({(w.recipe, w.updated) for w in parts}) > 1:
            return None
        axis = eqn.params["dimension" if "dimension" in eqn.params else "axis"]
        shapes = [w.type.shape for w in parts]
        moves = [[Reshape((*s[:axis], 1, *s[axis:]))] if len(s) < like.ndim else [] for s in shapes]
        packed = None
        if all(w.packed is not None and w.factor is None for w in parts):
            pieces = [move_packed(w.packed, m, like) for w, m in zip(parts, moves, strict=True)]
            alike = len({w.floats is None for w in parts}) == 1
            if alike and all(q is not None for q in pieces):
                packed = call_with_out_sharding(
                    lambda q: views.joined(q, axis), like.sharding, pieces
                )
        if packed is None:
            parts = [self.decoded(w, eqn) for w in parts]
        floats = [w.floats for w in parts]
        sources = (s for w, m in zip(parts, moves, strict=True) for s in move_sources(w, m))
        joined = parts[0].replace(
            floats=None if floats[0] is None else self.run_unchanged(eqn, floats)[0],
            packed=packed,
            sources=tuple(dict.fromkeys(sources)),
            untouched=False,
            narrowed=any(w.narrowed for w in parts),
            coordinates=_joined_coordinates(list(map(_moved_coordinates, parts, moves)), axis),
        )
        return [joined]

    def _moved(self, eqn: JaxprEqn, w: Value, *indices: Value) -> list[Value] | None:
        if not is_weight(w) or any(map(is_weight, indices)) or not _keeps_values(eqn):
            return None
        if (plans := as_moves(eqn, indices)) is None:
            return None
        if (lookup := self._as_lookup(eqn, w, plans[0])) is not None:
            row = [a for a in lookup[0].order[1:] if w.type.shape[a] > 1]
            self.note_use(w, "lookup", row[-1:], alone=len(row) <= 1)
            if len(row) <= 1:  # matrices stay packed, as experts that are gathered for a product
                return [self._rows(eqn, w, lookup, indices)]
            if not np.isnan(_fill_value(eqn)):
                return None
        if any(is_symbolic_dim(like.size) for like in result_types(eqn)):
            return None
        w = self._cast(eqn, w)

        def run(w: Weight) -> Sequence[Value]:
            return self.run_unchanged(eqn, [w.floats, *indices])

        outputs: list[Weight] = []
        floats = [None] * len(plans) if w.floats is None else run(w)
        for moves, moved, like in zip(plans, floats, result_types(eqn), strict=True):
            own, packed = w, _constrained(w.packed, eqn)
            if packed is not None and (packed := move_packed(packed, moves, like)) is None:
                moved = run(own := self.decoded(w, eqn))[len(outputs)]
            outputs.append(
                own.replace(
                    floats=moved,
                    packed=packed,
                    sources=move_sources(w, moves),
                    dtype=like.dtype,
                    untouched=False,
                    coordinates=_moved_coordinates(w, moves),
                    shard=_moved_shard(own.shard, moves, like),
                )
            )
        return outputs

    def _cast(self, eqn: JaxprEqn, w: Weight) -> Weight:
        """If the equation is a narrowing cast, makes the packed values round as it does."""
        dtype = result_types(eqn)[0].dtype
        if _holds(dtype, w.dtype):
            return w
        if w.factor is None and w.packed is not None and _holds(dtype, w.packed.dtype):
            return w
        # Packed values can be rounded once, and only before they are multiplied.
        if w.factor is not None or (w.packed is not None and w.packed.dtype.itemsize < 4):
            return self.decoded(w, eqn)
        return w if w.packed is None else w.replace(packed=w.packed.astype(dtype), narrowed=True)

    def _as_lookup(self, eqn: JaxprEqn, w: Weight, moves: list[Move]) -> list[Value] | None:
        """If the moves look up rows of a table, returns them as `Transpose`, `Take` and others."""
        if eqn.primitive.name == "gather":
            return moves
        match moves:
            case [Slice(axis, jax.core.Tracer() as start, 1)] if w.type.ndim == 2:
                if not self.looping or w.type.shape[axis] > _MOST_LAYERS:
                    transpose = Transpose((axis, 1 - axis))
                    return [transpose, Take(start[None]), transpose]
        return None

    def _rows(
        self, eqn: JaxprEqn, w: Weight, moves: list[Any], indices: Sequence[Value]
    ) -> jax.Array:
        (transpose, take, *rest), like = moves, result_types(eqn)[0]
        if w.factor is not None and not np.isnan(_fill_value(eqn)):
            w = self.decoded(w, eqn)  # or the factor would multiply the fill value too

        def look_up(table: QuantizedArray, take: Take) -> jax.Array:
            rows = views.transposed(table, transpose.order)[take.ids].astype(like.dtype)
            if take.valid is not None:
                valid = lax.expand_dims(take.valid, range(take.valid.ndim, rows.ndim))
                rows = jnp.where(valid, rows, _fill_value(eqn))
            return move_array(rows, rest)

        floats = None if w.floats is None else self.run_unchanged(eqn, [w.floats, *indices])[0]
        rows = None if w.packed is None else with_out_types(look_up, like)(w.packed, take)
        return w.replace(floats=floats).values(rows)


def are_floats(eqn: JaxprEqn) -> bool:
    """Whether the first two operands and the results are floats of 16 bits or more."""
    types: list[ArrayType] = operand_types(eqn)[:2] + result_types(eqn)
    return all(is_float(aval.dtype) and aval.dtype.itemsize > 1 for aval in types)


def _reads(eqn: JaxprEqn, variables: set[Var]) -> bool:
    return any(isinstance(var, Var) and var in variables for var in eqn.invars)


def _holds(wide: np.dtype, narrow: np.dtype) -> bool:
    return wide == narrow or wide.itemsize > narrow.itemsize


def _keeps_values(eqn: JaxprEqn) -> bool:
    """Whether packed data can still stand for the result, if the equation is a move or a cast."""
    match eqn.primitive.name:
        case "convert_element_type":
            return are_floats(eqn)
        case "reduce_precision":
            own, params = jnp.finfo(result_types(eqn)[0].dtype), eqn.params
            return params["exponent_bits"] >= own.nexp and params["mantissa_bits"] >= own.nmant
        case "device_put":
            return not isinstance(eqn.params["devices"][0], Format)  # which is for one shape
    return True


def _constrained(q: QuantizedArray | None, eqn: JaxprEqn) -> QuantizedArray | None:
    """Gives each leaf the sharding that an equation gives the weight."""
    if eqn.primitive.name == "device_put" and (place := eqn.params["devices"][0]) is not None:

        def put(x: jax.Array) -> jax.Array:
            own = (
                sharding_for_leaf(place, x.shape) if isinstance(place, jax.NamedSharding) else place
            )
            return bind_equation(eqn, x, devices=(own,))[0]

        return jax.tree.map(put, q)
    name = _SHARDINGS.get(eqn.primitive.name, "")
    if not isinstance(sharding := eqn.params.get(name), jax.NamedSharding):
        return q
    return jax.tree.map(
        lambda x: bind_equation(eqn, x, **{name: sharding_for_leaf(sharding, x.shape)})[0], q
    )


def _put_each(eqn: JaxprEqn, *arrays: jax.Array) -> list[jax.Array]:
    """A `device_put` of several arrays, as one for each."""
    own = [{name: each[i : i + 1] for name, each in eqn.params.items()} for i in range(len(arrays))]
    return [bind_equation(eqn, x, **params)[0] for x, params in zip(arrays, own, strict=True)]


def _fill_value(eqn: JaxprEqn) -> float:
    value = eqn.params.get("fill_value")
    return np.nan if value is None else float(value)


def _moved_shard(shard: Shard | None, moves: Sequence[Move], like: ArrayType) -> Shard | None:
    for move in moves:
        shard = shard.transpose(move.order) if shard and isinstance(move, Transpose) else None
    return shard and shard.holding(shard.floats.astype(like.dtype), shard.axis)


def _moved_coordinates(w: Weight, moves: Sequence[Move]) -> tuple[np.ndarray, ...] | None:
    if w.coordinates is None or not is_static(moves):
        return None
    return tuple(move_array(x, moves) for x in w.coordinates)


def _joined_coordinates(parts: list[Any], axis: int) -> tuple[np.ndarray, ...] | None:
    if any(part is None or len(part) != len(parts[0]) for part in parts):
        return None
    return tuple(np.concatenate(grids, axis) for grids in zip(*parts, strict=True))
