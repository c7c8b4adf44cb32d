"""The options that `simulate` and `blame` share, and the steps that both take with them."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxlowp._checks import check_choice
from jaxlowp._types import Key, Tree
from jaxlowp._warnings import warn
from jaxlowp.codec.operations import Target
from jaxlowp.codec.rounding import Mode
from jaxlowp.codec.stochastic import check_mode, seed_for
from jaxlowp.formats import Format
from jaxlowp.formats.names import FLOAT32, FORMATS, FormatLike, full_name, get_format, names_of
from jaxlowp.ops.tensor_cores import CHIPS, Chip
from jaxlowp.program.skipping import Selection, Skipped
from jaxlowp.program.tracing import Invocation, Traced
from jaxlowp.quant.array import is_quantized
from jaxlowp.transform.core import notes
from jaxlowp.transform.core.boxes import Value
from jaxlowp.transform.simulate.accumulate import Accumulator
from jaxlowp.transform.simulate.chips import Device
from jaxlowp.transform.simulate.interpreter import Simulate, State
from jaxlowp.transform.simulate.minifloats import is_minifloat, shared_target

_PROBLEMS = {
    notes.Opaque: "simulate cannot look into these operations, so it rounds only their results",
    notes.Unordered: "simulate cannot give these sums the accumulator, so they add as written",
    notes.TooNarrow: (
        "These operations have a dtype that cannot hold the format, so they round twice"
    ),
    notes.LostConstant: "These constants overflow the format, or vanish in it",
}


class Settings(NamedTuple):
    """Checked options."""

    format: Format | None
    mode: Mode
    saturate: bool
    sums: Format | Device | None
    key: Key | None

    @classmethod
    def of(
        cls,
        fmt: FormatLike | None,
        rounding: Mode = "nearest_even",
        saturate: bool = False,
        accumulate: FormatLike | Chip | None = None,
        key: Key | None = None,
    ) -> "Settings":
        mode = check_mode(rounding, key)
        if not isinstance(saturate, bool | np.bool_):
            raise TypeError(f"saturate must be True or False, not {saturate!r}.")
        chosen = None if fmt is None else get_format(fmt)
        return cls(
            chosen, mode, bool(saturate), None if accumulate is None else _sums(accumulate), key
        )

    def prepare(self, call: Invocation) -> "Simulation":
        own, rounding = None if self.format else shared_target(call), (self.mode, self.saturate)
        if own:
            mode = own.mode if self.mode == "nearest_even" else self.mode
            rounding = mode, own.saturate or self.saturate
        elif rounding != ("nearest_even", False) and not (
            self.format or isinstance(self.sums, Format)
        ):
            warn("rounding and saturate have no effect without a format.")
        fmt, sums = own.format if own else self.format, self.sums
        if sums is None and fmt == FLOAT32 and rounding[0] != "nearest_even":
            sums = fmt  # a sum that float32 has rounded to nearest would leave nothing to round
        call = call.with_floats_as_arrays()
        return Simulation(
            call,
            call.trace(lambda x: bool(own) and is_minifloat(x)),
            Target(fmt, *rounding) if fmt else None,
            Target(sums, *rounding) if isinstance(sums, Format) else sums,
            self.key,
            own,
        )


class Simulation(NamedTuple):
    """A traced call, and how to run it. `minifloats` has the settings of any such arguments."""

    call: Invocation
    traced: Traced
    target: Target | None
    accumulator: Accumulator | None
    key: Key | None
    minifloats: Target | None

    def run(
        self,
        inputs: Sequence[Value],
        selection: Selection | None,
        skipped: Sequence[Skipped],
        switches: jax.Array | None = None,
    ) -> tuple[list[Value], list[notes.Note]]:
        """The outputs and the notes, after warning of those. `skipped` is about the inputs."""
        seed = None if self.key is None else seed_for(self.key, self.key)
        interpreter = Simulate(self.target, self.accumulator, selection=selection)
        interpreter, is_scale = (
            interpreter.with_state(State(seed, switches)),
            _in_quantized(self.call),
        )

        def argument(index: int, x: Value, skips: Skipped) -> Value:
            if is_minifloat(x):
                return x.astype(np.float32)
            return x if is_scale[index] else interpreter.round_argument(x, skips)

        given = map(argument, self.traced.inputs, inputs, skipped)
        outputs = interpreter.run_unboxed(None, self.traced.jaxpr, *given)
        for kind, problem in _PROBLEMS.items():
            notes.warn_of(interpreter.notes, kind, problem)
        if not (
            self.minifloats
            or any(isinstance(note, notes.Changed | notes.Unordered) for note in interpreter.notes)
        ):
            warn(f"simulate changed nothing: {self._why_unchanged()}.")
        return outputs, interpreter.notes

    def _why_unchanged(self) -> str:
        if self.target is not None:
            return "the function has no floats to round"
        if self.accumulator is None:
            return "it was given neither fmt nor accumulate"
        return "the function has no sum or product of floats that the accumulator can take"


def _sums(spec: FormatLike | Chip) -> Format | Device:
    if isinstance(spec, str) and not full_name(spec).startswith("binary"):
        if (
            name := check_choice("accumulator", spec, ["tpu", *CHIPS, *names_of(FORMATS)])
        ) == "tpu":
            return "tpu"
        spec = CHIPS.get(name, name)
    return spec if isinstance(spec, Chip) else get_format(spec)


def _in_quantized(tree: Tree) -> list[bool]:
    """Whether each leaf is part of a quantized array. Rounding a scale would change the weights."""
    nodes = jax.tree.leaves(tree, is_quantized)
    return [is_quantized(node) for node in nodes for _ in jax.tree.leaves(node)]
