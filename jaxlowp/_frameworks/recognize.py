"""Recognizes the frameworks' classes, path keys and source files."""

import functools
import os
import re
import sysconfig
from collections.abc import Hashable

from jaxlowp._types import Tree

OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
JAX_FILE = re.compile(r"[/\\]jax[/\\](_src|experimental)[/\\]|[/\\]contextlib\.py$")
_FRAMEWORKS = "flax|equinox|haiku|keras|optax|chex|jaxtyping|beartype|typeguard|einops"
FRAMEWORK_FILE = re.compile(rf"-packages[/\\]({_FRAMEWORKS})[/\\]|^<frozen ")
NAMING_FILE = re.compile(r"-packages[/\\](flax[/\\]linen|haiku)[/\\]")  # these name each layer


@functools.lru_cache(4096)
def is_users_file(file: str) -> bool:
    """Whether a source file belongs to neither JAX, a framework, Python itself nor jaxlowp."""
    in_python = file.startswith(sysconfig.get_path("stdlib")) and "-packages" not in file
    in_library = JAX_FILE.search(file) or FRAMEWORK_FILE.search(file)
    return not (in_python or in_library or file.startswith(OUR_FOLDER))


def is_instance(node: Tree, package: str, name: str) -> bool:
    """`isinstance` by name, without importing the package."""
    return any(c.__name__ == name and c.__module__.startswith(package) for c in type(node).__mro__)


def is_model(node: Tree) -> bool:
    """Whether it is a module that holds its own parameters."""
    return is_instance(node, "flax.nnx", "Module") or is_instance(node, "equinox.", "Module")


def is_equinox_state(node: Tree) -> bool:
    return is_instance(node, "equinox.", "State")


def is_flax_box_key(key: Hashable) -> bool:
    return getattr(key, "name", "") in ("value", "raw_value")
