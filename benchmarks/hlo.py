"""Adds up what a compiled program costs, from its text. These are estimates, not timings."""

import math
import pathlib
import re
from typing import NamedTuple

_MOVES = {"fusion", "copy", "custom-call", "slice", "reshape", "transpose", "reduce-window"}
_V5E_BYTES_A_CYCLE = 819 / 1.5  # GB/s over GHz


class Instruction(NamedTuple):
    name: str
    kind: str
    written: float
    read: float
    text: str

    def callees(self, attribute):
        return re.findall(r"%([\w.-]+)", re.search(rf"{attribute}=(\{{.*?\}}|\S+)", self.text)[1])


def _bytes(types):
    arrays = re.findall(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]", types)
    return sum(int(b or 8) / 8 * math.prod(map(int, re.findall(r"\d+", s))) for b, s in arrays)


def _computations(text):
    found = {}
    for entry, name, body in re.findall(r"^(ENTRY )?%(\S+) .*?\{\n(.*?)^\}", text, re.M | re.S):
        sizes, found[entry.strip() or name] = {}, []
        for line in body.splitlines():
            if match := re.match(
                r" *(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(?:, |$)", line
            ):
                result, types, kind, operands = match.groups()
                sizes[result] = _bytes(types)
                read = sum(sizes.get(o, 0) for o in set(re.findall(r"%([\w.-]+)", operands)))
                step = Instruction(result, kind, sizes[result], read, line)
                found[entry.strip() or name].append(step)
    return found


def _total(computations, name, cost):
    def of(step):
        if step.kind == "conditional":
            branches = re.findall(r"%([\w.-]+)", step.text.partition("_computation")[2])
            return max(_total(computations, b, cost) for b in branches if b in computations)
        if step.kind != "while":
            return cost(step)
        test = " ".join(s.text for s in computations[step.callees("condition")[0]])
        known = re.search(r'known_trip_count":\{"n":"(\d+)', step.text)
        trips = int((known or re.search(r"s32\[\]\S* constant\((\d+)\)", test))[1])
        return trips * _total(computations, step.callees("body")[0], cost)

    return sum(map(of, computations[name]))


def bytes_moved(compiled):
    """What a GPU's kernels read and write, as if there were no cache."""
    computations = _computations(compiled.as_text())

    def cost(step):
        if step.kind not in _MOVES:
            return 0
        inside = computations[step.callees("calls")[0]] if step.kind == "fusion" else []
        if any(s.kind == "dynamic-update-slice" for s in inside):
            return 2 * max(step.read - step.written, 0)  # in place
        unread = sum(s.read - s.written for s in inside if s.kind == "dynamic-slice")
        return step.written + max(step.read - unread, 0)

    return _total(computations, "ENTRY", cost)


def _grids(jaxpr):
    """The steps of each Pallas kernel, by the bytes that it writes and reads."""
    for eqn in getattr(jaxpr, "jaxpr", jaxpr).eqns:
        if eqn.primitive.name == "pallas_call":
            ends = eqn.outvars, eqn.invars
            sizes = tuple(sum(v.aval.size * v.aval.dtype.itemsize for v in end) for end in ends)
            yield sizes, math.prod(eqn.params["grid_mapping"].grid)
            continue
        for value in eqn.params.values():
            for inner in value if isinstance(value, tuple) else [value]:
                if hasattr(inner, "eqns"):
                    yield from _grids(inner)


def dump_flags(folder):
    """The LIBTPU_INIT_ARGS with which libtpu writes each kernel's schedule to a folder."""
    options = {"to": folder, "llo_text": "true", "llo_pass_label_regex": "final_bundles"}
    return " ".join(f"--xla_jf_dump_{key}={value}" for key, value in options.items())


def cycles(traced, compiled, folder):
    """XLA's estimate on a v5e. A kernel takes its schedule or its memory traffic, if longer."""
    grids, bundles = dict(_grids(traced.jaxpr)), {}
    computations = _computations(compiled.as_text())
    # Kernels that are alike are scheduled once, under any of their names.
    for step in (s for body in computations.values() for s in body if "tpu_custom_call" in s.text):
        for path in pathlib.Path(folder).glob(f"*-{step.name}-*schedule-analysis*"):
            count = re.search(r"total scheduled bundles: *(\d+)", path.read_text())[1]
            bundles[step.written, step.read] = int(count)
    for path in pathlib.Path(folder).iterdir():
        path.unlink()

    def cost(step):
        traffic, sizes = (step.read + step.written) / _V5E_BYTES_A_CYCLE, (step.written, step.read)
        if "tpu_custom_call" in step.text:
            return max(bundles[sizes] * grids[sizes], traffic)
        if estimate := re.search(r'"estimated_cycles":"(\d+)"', step.text):
            return int(estimate[1])
        return traffic if step.kind in _MOVES - {"custom-call"} else 0

    return _total(computations, "ENTRY", cost)
