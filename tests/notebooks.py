"""Reads the notebooks."""

import ast
import json
import pathlib

ROOT = pathlib.Path(__file__).parents[1]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))


def cells(path, kind="code"):
    every = json.loads(path.read_text("utf-8"))["cells"]
    return ["".join(cell["source"]) for cell in every if cell["cell_type"] == kind]


def definitions(number):
    """A notebook's imports, functions, classes and constants, without the work that it does."""

    def defines(node):
        if isinstance(node, ast.Assign):
            return ast.unparse(node.targets[0]).isupper() and "questions" not in ast.unparse(node)
        return isinstance(node, ast.Import | ast.ImportFrom | ast.FunctionDef | ast.ClassDef)

    names = {"__name__": "__main__"}
    for node in filter(defines, ast.parse("\n".join(cells(NOTEBOOKS[number - 1]))).body):
        exec(ast.unparse(node), names)
    return names
