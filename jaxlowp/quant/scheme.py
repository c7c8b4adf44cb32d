"""What a quantization scheme is, and the presets."""

import dataclasses
from typing import Any, Literal, get_args

from jaxlowp._checks import check_choice, check_integer
from jaxlowp.codec.scaling import NEGLIGIBLE
from jaxlowp.formats import FloatFormat, Format
from jaxlowp.formats.names import E8M0, FLOAT32, FormatLike, get_format

MxRule = Literal["floor", "ceil", "even", "rceil"]
ScaleRule = Literal[MxRule, "absmax", "mse"]
TensorScale = Literal["multiply", "divide"]
ScaleFormat = FloatFormat | Literal["float32"]
ZeroPoint = bool | Literal["float"]
NamedBlock = Literal["axis", "tensor"]
Block = int | tuple[int, int] | NamedBlock
MX_RULES: tuple[MxRule, ...] = get_args(MxRule)


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Scheme:
    """How an array is stored: codes of one format, and a scale for each block of them.

    A value is `(element - zero_point) * scale`. Under E8M0 scales, integer elements are fixed
    point with their largest value just under 2, as in MXINT8.

    Args:
        element: The format of the codes, of up to 16 bits. A float format needs a zero. An unsigned
            one without zero points stores negative values as 0. A posit's block is scaled to the
            top of its most precise range, such as 16, and not to its largest value.
        block: What shares a scale. A count of neighbours along the axis; a tile `(rows, columns)`
            over the last two axes; `"axis"` for the whole axis; or `"tensor"` for each trailing
            matrix.
        scale_format: `"float32"`, or a float format of up to 16 bits with a NaN.
        scale_rule: For E8M0 scales `floor`, `ceil`, `even` or `rceil`. For others `absmax`, or
            `rceil`, which rounds up so that nothing clips. `mse` starts from the default rule
            and searches the scales near it.
        tensor_scale: `"multiply"` or `"divide"` adds a float32 for each trailing matrix, by which
            the block scales are multiplied or divided. It extends a narrow scale format's range.
        zero_point: Whether each block of integer elements has an offset. With `"float"`, that is
            stored like a scale, and a value is `element * scale + zero_point`.
        signed_scales: Whether a scale may be negative, so that a block's largest value falls on the
            longer side of lopsided elements, such as the -8 of `int4`.
        hadamard: A power of two. Each so many values along the axis are stored after an orthonormal
            Hadamard transform, which spreads outliers. The array still stands for the originals.

    Examples:
        >>> scheme = lp.Scheme("uint4", 64, scale_format="bfloat16", zero_point=True)
        >>> lp.quantize(jnp.ones((8, 64)), scheme).bits_per_value
        4.375
    """

    element: Format
    block: Block
    scale_format: ScaleFormat
    scale_rule: ScaleRule
    tensor_scale: TensorScale | None
    zero_point: ZeroPoint
    signed_scales: bool = False  # older pickles lack these two
    hadamard: int | None = None

    def __init__(
        self,
        element: FormatLike,
        block: Block,
        *,
        scale_format: FormatLike = "float32",
        scale_rule: ScaleRule | None = None,
        tensor_scale: TensorScale | None = None,
        zero_point: ZeroPoint = False,
        signed_scales: bool = False,
        hadamard: int | None = None,
    ) -> None:
        element, scale = get_format(element), _scale_format(scale_format)
        if scale_rule is None:
            scale_rule = default_rule(element, scale)
        rule = check_choice("scale_rule", scale_rule, get_args(ScaleRule))
        if tensor_scale is not None:
            tensor_scale = check_choice("tensor_scale", tensor_scale, get_args(TensorScale))
        is_named = isinstance(zero_point, str)
        points = check_choice("zero_point", zero_point, ["float"]) if is_named else bool(zero_point)
        size = None if hadamard is None else check_integer("hadamard", hadamard, 2, 4096)
        values = (
            element,
            _block(block),
            scale,
            rule,
            tensor_scale,
            points,
            bool(signed_scales),
            size,
        )
        for field, value in zip(dataclasses.fields(self), values, strict=True):
            object.__setattr__(self, field.name, value)
        if reason := self._flaw():
            raise ValueError(f"Impossible scheme: {reason}.")

    def _flaw(self) -> str | None:
        element, scale, rule = self.element, self.scale_format, self.scale_rule
        if element.bits > 16:
            return f"elements have up to 16 bits, but {element.name} has {element.bits}"
        if scale != "float32" and scale.bits > 16:
            return f"scales are float32 or have up to 16 bits, but {scale.name} has {scale.bits}"
        if not element.has_zero and (element.is_float or scale == E8M0):
            return f"the element format {element.name} has no zero"
        if element.max <= 0:
            return f"the element format {element.name} has no positive value"
        if element.grid is None and element.least_positive < NEGLIGIBLE:
            return f"{element.name} has values under 2**-90, which a scale would make vanish"
        if self.zero_point and not element.is_integer:
            return f"zero_point needs integer elements, not {element.name}"
        if scale == E8M0 and rule == "absmax":
            return f"with E8M0 scales, scale_rule is one of {', '.join(MX_RULES)} or mse"
        if scale != E8M0 and rule in ("floor", "ceil", "even"):
            return f"scale_rule {rule!r} needs E8M0 scales; use absmax, rceil or mse"
        if rule == "even" and element.grid is None:
            return f"scale_rule 'even' needs evenly spaced elements, which {element.name} lacks"
        if self.tensor_scale and (isinstance(scale, str) or scale.exponent_bits > 6):
            return "a tensor_scale only serves a scale_format of narrow range, such as e4m3"
        if self.hadamard and self.hadamard.bit_count() > 1:
            return f"hadamard must be a power of two, not {self.hadamard}"
        if self.hadamard and (isinstance(self.block, tuple) or self.block == "tensor"):
            return f"hadamard needs blocks along one axis, not {self.block!r}"
        return self._flaw_of_signs()

    def _flaw_of_signs(self) -> str | None:
        element, offsets = self.element, self.zero_point == "float"
        unsigned = self.scale_format != "float32" and not self.scale_format.signed
        if (self.signed_scales or offsets) and (unsigned or self.tensor_scale):
            option = "zero_point='float'" if offsets else "signed_scales"
            return f"{option} needs a signed scale_format, and no tensor_scale"
        if offsets and element.min < 0:
            return f"zero_point='float' needs unsigned elements, not {element.name}"
        if self.signed_scales and (self.zero_point or -element.min <= element.max):
            return "signed_scales needs elements that reach further below zero, and no zero_point"
        return None

    @property
    def name(self) -> str:
        """The preset's name, with the rule if that differs, or else the call that builds this."""
        for name, preset in PRESETS.items():
            if dataclasses.replace(self, scale_rule=None) == preset:  # type: ignore[arg-type]
                return name if self == preset else f"{name}:{self.scale_rule}"
        return repr(self)

    def __repr__(self) -> str:
        scale = getattr(self.scale_format, "name", self.scale_format)
        text = f"{self.element.name!r}, {self.block!r}, scale_format={scale!r}"
        text += f", scale_rule={self.scale_rule!r}"
        text += f", tensor_scale={self.tensor_scale!r}" if self.tensor_scale else ""
        text += f", zero_point={self.zero_point!r}" if self.zero_point else ""
        text += ", signed_scales=True" if self.signed_scales else ""
        return f"Scheme({text}{f', hadamard={self.hadamard}' if self.hadamard else ''})"


SchemeLike = Scheme | str


def default_rule(element: Format, scale_format: ScaleFormat) -> ScaleRule:
    if scale_format != E8M0:
        return "absmax"
    # With two values a binade, E2M1 loses less by clipping a little than by a doubled scale.
    return "even" if element == get_format("e2m1") else "rceil"


def _scale_format(spec: FormatLike) -> ScaleFormat:
    if (fmt := get_format(spec)) == FLOAT32:
        return "float32"
    if not (fmt.is_float and fmt.has_nan):
        raise ValueError(f"scale_format must be float32 or a float with a NaN, not {fmt.name}.")
    return fmt


def _block(block: object) -> Block:
    if isinstance(block, str):
        return check_choice("block", block, get_args(NamedBlock))
    if not isinstance(block, tuple | list):
        return check_integer("block", block, 1)
    if len(block) != 2:
        raise ValueError(f"A tile is (rows, columns), but block is {block!r}.")
    return check_integer("block", block[0], 1), check_integer("block", block[1], 1)


PRESETS = {
    "mxfp8_e4m3": Scheme("e4m3", 32, scale_format="e8m0"),
    "mxfp8_e5m2": Scheme("e5m2", 32, scale_format="e8m0"),
    "mxfp6_e2m3": Scheme("e2m3", 32, scale_format="e8m0"),
    "mxfp6_e3m2": Scheme("e3m2", 32, scale_format="e8m0"),
    "mxfp4": Scheme("e2m1", 32, scale_format="e8m0"),
    "mxint8": Scheme("int8_sym", 32, scale_format="e8m0"),
    "nvfp4": Scheme("e2m1", 16, scale_format="e4m3", tensor_scale="multiply"),
    "int8": Scheme("int8_sym", "axis"),
    "fp8": Scheme("e4m3", "axis"),
    "int4": Scheme("int4", 128),
    "nf4": Scheme("nf4", 64),
    "fp8_block": Scheme("e4m3", (128, 128)),
    "q8_0": Scheme("int8_sym", 32, scale_format="float16"),
    "q5_0": Scheme("int5", 32, scale_format="float16", signed_scales=True),
    "q5_1": Scheme("uint5", 32, scale_format="float16", zero_point="float"),
    "q4_0": Scheme("int4", 32, scale_format="float16", signed_scales=True),
    "q4_1": Scheme("uint4", 32, scale_format="float16", zero_point="float"),
    "iq4_nl": Scheme("iq4_nl", 32, scale_format="float16", signed_scales=True),
}
SCHEME_NAMES = (*PRESETS, "mxfp8")


def get_scheme(name: SchemeLike, **overrides: Any) -> Scheme:
    """Looks up a preset, and replaces any of `Scheme`'s arguments in it.

    The presets are `mxfp8_e4m3` (or `mxfp8`), `mxfp8_e5m2`, `mxfp6_e2m3`, `mxfp6_e3m2`, `mxfp4`,
    `mxint8`, `nvfp4`, `int8`, `fp8`, `int4`, `nf4` and `fp8_block`, and GGUF's `q8_0`, `q5_0`,
    `q5_1`, `q4_0`, `q4_1` and `iq4_nl`. Wherever a scheme is named, a scale rule may follow a
    colon.

    Examples:
        >>> lp.get_scheme("mxfp4", scale_rule="floor") == lp.get_scheme("MXFP4:floor")
        True
    """
    scheme = name
    if not isinstance(scheme, Scheme):
        _refuse_recipe(name)
        preset, colon, rule = name.partition(":") if isinstance(name, str) else (name, "", "")
        preset = check_choice("scheme", preset, SCHEME_NAMES)
        scheme = PRESETS.get(preset, PRESETS["mxfp8_e4m3"])
        overrides = ({"scale_rule": rule} if colon else {}) | overrides
    if not overrides:
        return scheme
    for option in overrides:
        check_choice("scheme option", option, [field.name for field in dataclasses.fields(Scheme)])
    if scheme.scale_rule == default_rule(scheme.element, scheme.scale_format):
        overrides.setdefault("scale_rule", None)  # the default follows a changed format
    return dataclasses.replace(scheme, **overrides)


def _refuse_recipe(spec: object) -> None:
    """Recipes are built on schemes, so this file knows them only by their fields and names."""
    advice = (
        "A recipe is for quantization_aware and quantized_dot_general. Here, pass the scheme that "
        'it would give to Recipe(weights=...), such as "nvfp4".'
    )
    if all(hasattr(spec, field) for field in ("weights", "activations", "gradients")):
        raise TypeError(f"A scheme is needed here, not a Recipe. {advice}")
    if isinstance(spec, str) and spec.strip().lower() in ("nvfp4_full", "fp8_tensor"):
        raise ValueError(f"Unknown scheme {spec!r}: that is a recipe. {advice}")
