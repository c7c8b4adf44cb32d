"""How one leaf is described in our own format's metadata, and which tensors hold it."""

import dataclasses

import jax
import ml_dtypes
import numpy as np

from jaxlowp._checks import check_choice, check_integer
from jaxlowp._types import Json, Leaf, Settings, Shaped
from jaxlowp.checkpoint.documents import expect
from jaxlowp.checkpoint.placing import is_key
from jaxlowp.checkpoint.reading import DTYPES, Stored
from jaxlowp.checkpoint.writing import on_host
from jaxlowp.codec.codes import code_dtype
from jaxlowp.codec.dtypes import is_float
from jaxlowp.codec.minifloat import Minifloat
from jaxlowp.codec.rounding import DETERMINISTIC
from jaxlowp.formats import Format, from_fields, to_fields
from jaxlowp.formats.names import FORMATS, FormatLike, get_format
from jaxlowp.quant.array import QuantizedArray, abstract, shared_axes, validate
from jaxlowp.quant.leaves import LEAVES
from jaxlowp.quant.scheme import Scheme

_NAMES_OF_VERSION_3 = "binary8p3se", "binary8p4se", "posit8", "posit16", "int16", "uint16"
_PLAIN = bool | int | float | str
# Dtypes that safetensors lacks. They are stored as bytes, along one more axis.
_AS_BYTES = {
    name: np.dtype(getattr(ml_dtypes, name, name))
    for name in (*ml_dtypes.__all__, "complex64", "complex128")
    if name.startswith(("float", "int", "uint", "complex"))
    and np.dtype(getattr(ml_dtypes, name, name)) not in DTYPES.values()
}
_BY_NAME = {dtype.name: dtype for dtype in DTYPES.values()} | _AS_BYTES


def describe_leaf(leaf: Leaf) -> tuple[Settings, dict[str, np.ndarray]]:
    """The leaf's description, and its tensors by the part that each plays."""
    if isinstance(leaf, QuantizedArray):
        per_matrix = validate(leaf).tensor_scale
        if per_matrix is not None and per_matrix.shape != leaf.shape[:-2]:
            raise ValueError("Cannot save a tensor scale for each row; quantize whole matrices.")
        parts = {part: on_host(x) for part in LEAVES if (x := getattr(leaf, part)) is not None}
        scheme = scheme_to_json(leaf.scheme)
        axes = [leaf.axis, *shared_axes(leaf)] if shared_axes(leaf) else leaf.axis
        entry = {"scheme": scheme, "shape": leaf.shape, "axis": axes, "dtype": leaf.dtype.name}
        return {"kind": "quantized", **entry}, parts
    if isinstance(leaf, Minifloat):
        entry = {"rounding": leaf.rounding, "saturate": leaf.saturate}
        return {"kind": "minifloat", "format": format_to_json(leaf.format), **entry}, {
            "array": on_host(leaf.codes)
        }
    if is_key(leaf):
        entry = {"kind": "key", "impl": str(jax.random.key_impl(leaf))}
        return entry, {"array": on_host(jax.random.key_data(leaf))}
    if isinstance(leaf, jax.Array | np.ndarray | np.generic) and leaf.dtype.name in _BY_NAME:
        x = np.asarray(on_host(leaf), _BY_NAME[leaf.dtype.name], order="C")
        data = x[..., None].view(np.uint8) if x.dtype.name in _AS_BYTES else x
        return {"kind": "array", "dtype": x.dtype.name}, {"array": data}
    if isinstance(leaf, _PLAIN):
        return {"kind": "value", "value": leaf}, {}
    if callable(leaf) and not hasattr(leaf, "dtype"):
        return {"kind": "function"}, {}
    raise TypeError(f"Cannot save a {type(leaf).__name__} of {getattr(leaf, 'dtype', 'objects')}.")


def scheme_to_json(scheme: Scheme) -> Settings:
    options = {name: format_to_json(value) for name, value in vars(scheme).items()}
    if not scheme.signed_scales:
        options.pop("signed_scales", None)  # older versions know neither
    if not scheme.hadamard:
        options.pop("hadamard", None)
    return options


def version_needed(leaf: Leaf) -> int:
    """The first version of the format that can describe it."""
    if not isinstance(leaf, QuantizedArray):
        return 3 if isinstance(leaf, Minifloat) else 1
    scheme = leaf.scheme
    if (
        not all(map(_is_in_version_1, (scheme.element, get_format(scheme.scale_format))))
        or scheme.hadamard
        or shared_axes(leaf)
    ):
        return 3
    return 2 if scheme.signed_scales or scheme.zero_point == "float" else 1


def _is_in_version_1(fmt: Format) -> bool:
    if FORMATS.get(fmt.name) == fmt:
        return fmt.name not in _NAMES_OF_VERSION_3
    return fmt.is_float and fmt.subnormals and not fmt.saturating


def scheme_from_json(options: Settings) -> Scheme:
    names = options.keys() & {"element", "scale_format"}
    formats: Settings = {name: format_from_json(options[name]) for name in names}
    return Scheme(**options | formats)


def format_from_json(value: Json) -> FormatLike:
    return from_fields(value) if isinstance(value, dict) else value


def format_to_json(value: Json) -> Json:
    if not isinstance(value, Format):
        return value
    return value.name if FORMATS.get(value.name) == value else to_fields(value)


def restore(entry: Settings, parts: dict[str, Stored]) -> Stored:
    """Undoes `describe_leaf`, checking the description against the tensors' shapes and dtypes."""
    kind = entry.get("kind")
    if kind == "quantized":
        return _restore_quantized(entry, parts)
    if kind in ("value", "function") and not parts:
        value = expect(entry.get("value"), _PLAIN, "value") if kind == "value" else None
        return Stored(None, lambda: value)
    if kind not in ("array", "key", "minifloat") or list(parts) != ["array"]:
        raise ValueError(f"A leaf of kind {kind!r:.80} cannot have the tensors {list(parts)}.")
    stored = parts["array"]
    if kind == "minifloat":
        return _restore_minifloat(entry, stored)
    if kind == "key":
        impl = expect(entry.get("impl"), str, "impl")

        def wrap(data: jax.Array) -> jax.Array:
            return jax.random.wrap_key_data(data, impl=impl)

        return Stored(jax.eval_shape(wrap, stored.spec), lambda: wrap(stored.read()))
    dtype = _dtype(entry)
    if dtype.name not in _AS_BYTES:
        _check(stored, jax.ShapeDtypeStruct(stored.spec.shape, dtype), "The tensor")
        return stored
    shape = stored.spec.shape[:-1]
    _check(stored, jax.ShapeDtypeStruct((*shape, dtype.itemsize), np.uint8), "The tensor")
    return Stored(jax.ShapeDtypeStruct(shape, dtype), lambda: stored.read().view(dtype)[..., 0])


def _dtype(entry: Settings) -> np.dtype:
    if (name := expect(entry.get("dtype"), str, "dtype")) not in _BY_NAME:
        raise ValueError(f"Unknown dtype {name!r:.80}.")
    return _BY_NAME[name]


def _check(stored: Stored, spec: Shaped, what: str) -> None:
    if (stored.spec.shape, stored.spec.dtype) != (spec.shape, spec.dtype):
        raise ValueError(
            f"{what} is {stored.spec.dtype}{list(stored.spec.shape)}, "
            f"but should be {spec.dtype}{list(spec.shape)}."
        )


def _restore_minifloat(entry: Settings, codes: Stored) -> Stored:
    fmt = get_format(format_from_json(entry.get("format")))
    _check(codes, jax.ShapeDtypeStruct(codes.spec.shape, code_dtype(fmt.bits)), "The tensor")
    mode = check_choice("rounding", entry.get("rounding"), DETERMINISTIC)
    spec = Minifloat(codes.spec, fmt, mode, expect(entry.get("saturate"), bool, "saturate"))
    return Stored(spec, lambda: dataclasses.replace(spec, codes=codes.read()))


def _restore_quantized(entry: Settings, parts: dict[str, Stored]) -> Stored:
    scheme = scheme_from_json(expect(entry.get("scheme"), dict, "scheme"))
    shape = tuple(check_integer("shape", n, 0) for n in expect(entry.get("shape"), list, "shape"))
    if not is_float(dtype := _dtype(entry)):
        raise ValueError(f"A quantized array cannot stand for {dtype}.")
    spec = abstract(shape, scheme, entry.get("axis"), dtype)  # type: ignore[arg-type]
    needed = [part for part in LEAVES if getattr(spec, part) is not None]
    if set(parts) != set(needed):
        raise ValueError(f"{scheme.name} needs the tensors {needed}, not {list(parts)}.")
    for part in needed:
        _check(parts[part], getattr(spec, part), part)
    return Stored(spec, lambda: dataclasses.replace(spec, **{p: parts[p].read() for p in needed}))
