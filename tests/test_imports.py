"""The package's layering."""

import ast
import subprocess
import sys
from pathlib import Path

import splat_hf

ROOT = Path(splat_hf.__file__).parent
ORDER = ["flags", "ops", "configuration", "modeling", "export", "data", "evaluation", "training", "conversion"]
ORDER += ["lab", "cli"]


def level(module):
    return ORDER.index(module.split(".")[0])


def imports(file):
    package = file.relative_to(ROOT).parts[:-1]
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.level:
            parents = package[: len(package) - node.level + 1]
            yield from (".".join([*parents, node.module or alias.name]) for alias in node.names)


def test_imports_run_one_way():
    files = [file for file in ROOT.rglob("*.py") if not (file.parent == ROOT and file.name.startswith("__"))]
    edges = {(".".join(file.relative_to(ROOT).parts), target) for file in files for target in imports(file)}
    assert len(edges) > 50
    assert [edge for edge in edges if level(edge[1]) > level(edge[0])] == []


def test_no_absolute_import_goes_round_the_order_and_ops_need_no_transformers():
    for file in ROOT.rglob("*.py"):
        nodes = list(ast.walk(ast.parse(file.read_text(encoding="utf-8"))))
        names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
        names += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
        banned = {"splat_hf", "transformers"} if file.parent.name == "ops" else {"splat_hf"}
        assert not banned & {name.partition(".")[0] for name in names}, file


def test_importing_the_package_loads_no_training_tool():
    code = (
        "import splat_hf, sys; print([m for m in ('datasets', 'evaluate', 'peft', 'matplotlib') if m in sys.modules])"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.strip() == "[]"
