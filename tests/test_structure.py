import ast
import inspect
import pathlib
import re
import subprocess
import sys

import jaxlowp as lp

PACKAGE = pathlib.Path(lp.__file__).parent
LAYERS = [
    {"_checks", "_display"},
    {"formats"},
    {"codec"},
    {"quant"},
    {"training", "checkpoint", "analysis"},
    {"__init__"},
    {"cli"},
    {"__main__"},
]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_imports_follow_the_layers():
    level = {name: i for i, names in enumerate(LAYERS) for name in names}
    for path in PACKAGE.rglob("*.py"):
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for name in imports(path):
            top, other, *_ = *name.split("."), "__init__"
            assert top != "jaxlowp" or other == own or level[other] < level[own], (path, name)
            assert top != "jax" or (other != "_src" and level[own] >= level["codec"]), (path, name)
            assert not name.startswith("jax.extend") or path.name == "tracing.py"


def test_importing_needs_no_more_than_jax_and_optax():
    others = ["rich", "safetensors", "matplotlib", "huggingface_hub", "flax"]
    code = f"import sys; sys.modules.update(dict.fromkeys({others})); import jaxlowp"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def public():
    for name in lp.__all__:
        item = getattr(lp, name)
        if inspect.ismodule(item):
            yield from ((f"{name}.{n}", getattr(item, n)) for n in item.__all__)
        else:
            yield name, item


def signature(item):
    if not callable(item):
        return ""
    parameters = [
        p.replace(annotation=p.empty) for p in inspect.signature(item).parameters.values()
    ]
    return re.sub(r"<class '[\w.]*?(\w+)'>", r"\1", str(inspect.Signature(parameters)))


def test_the_public_names_and_signatures():
    lines = []
    for name, item in public():
        assert ">>>" in item.__doc__, f"{name} has no example"
        lines.append(name + signature(item))
        members = [n for n in vars(item) if n[0] != "_"] if inspect.isclass(item) else []
        lines += [
            f"{name}.{n}{signature(getattr(item, n) if n[-6:] != '_dtype' else None)}"
            for n in sorted(members)
        ]
    assert lines == pathlib.Path(__file__).with_name("public_api.txt").read_text().splitlines()
