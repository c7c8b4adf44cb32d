"""Which of JAX's calls is tracing the running code. Only the Python stack tells them apart."""

import sys
from types import FrameType

from jaxlowp._frameworks.recognize import JAX_FILE, OUR_FOLDER

# If JAX renames one of these functions, only a warning is lost or gained, and a test fails.
_ENTRIES = {
    "cache_miss": "jit",
    "jit_trace": "lower",
    "eval_shape": "inspect",
    "jit_eval_shape": "inspect",
    "make_jaxpr_f": "inspect",
}


def staging() -> str | None:
    """The outermost such call, or None if there is none, as in an eager `grad` or `scan`.

    It is "jit" for a call of a function under `jit` or `pmap`, "lower" for compiling or exporting
    one ahead of time, and "inspect" for a trace that is only read, or that jaxlowp itself runs.
    """
    frame: FrameType | None = sys._getframe()
    found = entered = None
    while frame:
        if JAX_FILE.search(file := frame.f_code.co_filename):
            entered = _ENTRIES.get(frame.f_code.co_name, entered)
        elif entered:
            found, entered = "inspect" if file.startswith(OUR_FOLDER) else entered, None
        frame = frame.f_back
    return found
