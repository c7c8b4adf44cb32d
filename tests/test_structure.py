import ast
import dataclasses
import graphlib
import inspect
import pathlib
import re
import subprocess
import sys
import typing

import pytest

import jaxlowp as lp

PACKAGE = pathlib.Path(lp.__file__).parent
ROOT = pathlib.Path(__file__).parents[1]
LAYERS = [
    {"_checks", "_display", "_types"},
    {"_jax", "_frameworks"},
    {"_warnings"},
    {"formats"},
    {"codec"},
    {"quant"},
    {"backends"},
    {"ops"},
    {"program"},
    {"transform"},
    {"calibration", "training", "checkpoint", "analysis"},
    {"llm"},
    {"__init__"},
    {"cli"},
    {"__main__"},
]
LATE_IMPORT = ("jaxlowp.quant.array", "jaxlowp.ops.operators")
SOURCES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path.read_text("utf-8")
    for path in PACKAGE.rglob("*.py")
}


def imports(module):
    for node in ast.walk(ast.parse(SOURCES[module])):
        if isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
            yield from (name for name in names if (module, name) != LATE_IMPORT)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_imports_follow_the_layers():
    level = {name: i for i, names in enumerate(LAYERS) for name in names}
    for module in SOURCES:
        own = module.split(".")[1]
        uses_jax = level[own] >= level["codec"] or own in ("_jax", "_frameworks", "_types")
        for name in imports(module):
            top, other, *_ = *name.split("."), "__init__"
            assert top != "jaxlowp" or other == own or level[other] < level[own], (module, name)
            assert top != "jax" or (other != "_src" and uses_jax), (module, name)


def test_no_files_form_a_cycle():
    graph = {
        module: {n if n in SOURCES else n.rpartition(".")[0] for n in imports(module)}
        for module in SOURCES
    }
    graphlib.TopologicalSorter(graph).prepare()


@pytest.mark.parametrize(
    ("pattern", "places"),
    [
        (r"lax\.optimization_barrier", "backends"),
        (r"import pallas|experimental\.pallas", "backends.kernels"),
        ("platform_dependent", "ops.choose"),
        (r"\.eqns|module_context|\"(call|body|cond)_jaxpr\"", "_jax"),
        ("__version_info__", "_jax"),
        (r"warnings\.warn|stacklevel", "_warnings"),
        (r"\.traceback\b(?!, name_stack)|name_stack\.stack", "program"),
        (r"[\"'](flax|equinox|haiku|eqx)\b", "_frameworks"),
    ],
)
def test_each_mechanism_has_one_place(pattern, places):
    users = [module for module, text in SOURCES.items() if re.search(pattern, text)]
    assert users
    assert all(module.startswith(f"jaxlowp.{places}") for module in users), users


def test_only_the_codec_and_the_reference_look_at_a_formats_class():
    """Elsewhere a class is named only in annotations, unions, casts and constructor calls."""
    users = set()
    for module, text in SOURCES.items():
        nodes = list(ast.walk(tree := ast.parse(text)))
        parts = [getattr(n, f, None) for n in nodes for f in ("annotation", "returns", "func")]
        parts += [n for n in nodes if isinstance(n, ast.Call) and ast.unparse(n.func) == "cast"]
        parts += [n for n in tree.body if isinstance(getattr(n, "value", None), ast.BinOp)]
        allowed = {node for part in parts if part for node in ast.walk(part)}
        names = {getattr(n, "id", None) or getattr(n, "attr", None) for n in set(nodes) - allowed}
        if names & {kind.__name__ for kind in typing.get_args(lp.formats.Format)}:
            users.add(module.removeprefix("jaxlowp."))
    assert users == {"formats.__init__", "codec.codes", "analysis.verify.reference"}


def test_a_cpu_needs_no_more_than_jax_and_optax_and_no_pallas():
    others = ["rich", "safetensors", "filelock", "regex", "matplotlib", "huggingface_hub", "flax"]
    others += ["jax.experimental.pallas"]
    code = f"""
import sys; sys.modules.update(dict.fromkeys({others}))
import jax, jaxlowp as lp
if jax.default_backend() == "cpu":
    work = jax.jit(lambda w: w[:8] @ lp.quantize(w, "mxfp4", axis=0))
    work.lower(jax.ShapeDtypeStruct((256, 256), "float32"))
"""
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
    if inspect.isclass(item) and issubclass(item, Warning):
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


def test_bit_operators_never_rely_on_precedence():
    """`a - b << c` and `a & b != 0` mean one thing in Python, and may read as another."""
    bitwise = ast.LShift | ast.RShift | ast.BitAnd | ast.BitOr | ast.BitXor
    for module, text in SOURCES.items():
        lines = text.encode().splitlines()
        for node in ast.walk(ast.parse(text)):
            for part in ast.iter_child_nodes(node):
                if not isinstance(part, ast.BinOp) or isinstance(part.op, ast.Pow):
                    continue
                if isinstance(node, ast.BinOp):
                    mixed = isinstance(node.op, bitwise) and type(node.op) is not type(part.op)
                else:
                    mixed = isinstance(node, ast.Compare) and isinstance(part.op, bitwise)
                if mixed and part.lineno == part.end_lineno:
                    line = lines[part.lineno - 1]
                    round_it = line[part.col_offset - 1], *line[part.end_col_offset :][:1]
                    assert bytes(round_it) == b"()", f"{module}, line {part.lineno}"


def test_the_reference_of_verify_uses_nothing_that_a_format_works_out():
    derived = {n for n in vars(lp.FloatFormat) if n[0] != "_"}
    derived -= {field.name for field in dataclasses.fields(lp.FloatFormat)}
    assert {"magnitude", "max_code", "max"} <= derived
    for node in ast.walk(ast.parse(SOURCES["jaxlowp.analysis.verify.reference"])):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value).endswith(("fmt", "format")):
            assert node.attr not in derived, f"line {node.lineno}"


def test_ci_runs_the_readmes_test_command():
    readme, script = ((ROOT / name).read_text("utf-8") for name in ("README.md", ".ci/run"))
    (command,) = re.findall(r"^pip install .*pytest.*", readme, re.MULTILINE)
    assert f"readme_tests() {{\n  {command}\n}}" in script
    assert "\n  readme_tests\n" in script
