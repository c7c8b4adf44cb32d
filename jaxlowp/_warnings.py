"""The one kind of warning that jaxlowp gives."""

import sys
import warnings

from jaxlowp._frameworks.recognize import is_users_file


class JaxlowpWarning(UserWarning):
    """Says what jaxlowp skipped or could not do. It names the line of your code that led there.

    Examples:
        >>> import warnings
        >>> with warnings.catch_warnings(action="ignore", category=lp.JaxlowpWarning):
        ...     float(lp.autocast(jnp.sin, "bfloat16")(0.0))  # which has no matmul to narrow
        0.0
    """


def warn(message: str) -> None:
    """Warns at the innermost frame that is the user's own."""
    frame, level = sys._getframe(), 1
    # The methods that `dataclass` writes have no file, but their module has.
    while frame.f_back and not is_users_file(frame.f_globals.get("__file__") or ""):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, JaxlowpWarning, stacklevel=level)
