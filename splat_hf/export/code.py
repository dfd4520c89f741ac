"""Generates the code that a checkpoint carries, from the package's own source.

Transformers loads remote code only from flat siblings, so `modeling/cache.py` becomes `splat_modeling_cache.py`. Two
rules keep a checkpoint to what its kind of model runs:

- A statement whose first line ends in `# only: WORDS` is left out, with its block, unless the kind has all those words.
  `or` separates choices, `not` before them all reverses the rule, and no kind has the word `package`.
- A top-level function, class, constant or import is left out unless something that is kept names it.

Whatever is kept appears as it was written, with its comments.
"""

import ast
import copy
import functools
import re
from pathlib import Path

from ..configuration.shipping import ENTRY, stamped

ROOT = Path(__file__).parents[1]
MARKED = re.compile(r"^( *)(\S.*?)  # only: ([a-z ]+)\n((?:\n*\1[ )\]}].*\n)*)", re.MULTILINE)


@functools.cache
def generate_code(kind: str) -> dict[str, str]:
    """Each file's name and text, for a "converted decoder", a "native encoder" and so on."""
    modules: dict[Path, _Module] = {}
    pending: list[tuple[Path, str | None]] = [(ROOT / "modeling" / "public.py", None)]
    while pending:
        file, name = pending.pop()
        if file not in modules:
            modules[file] = _Module(file, _for_kind(file.read_text(encoding="utf-8"), kind))
            pending += [(file, root) for root in modules[file].roots()]
        pending += modules[file].keep(name)
    return {f"{_flat_name(file)}.py": stamped(module.text()) for file, module in modules.items()}


def _for_kind(source: str, kind: str) -> str:
    def choose(match: re.Match[str]) -> str:
        indent, line, words, block = match.groups()
        choices = words.removeprefix("not ").split(" or ")
        wanted = any(set(choice.split()) <= set(kind.split()) for choice in choices) != words.startswith("not ")
        return f"{indent}{line}\n{_for_kind(block, kind)}" if wanted else ""

    return MARKED.sub(choose, source)


def _flat_name(file: Path) -> str:
    return "_".join(("splat", *file.relative_to(ROOT).with_suffix("").parts))


def _bound_name(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def _defined_names(node: ast.stmt) -> list[str | None]:
    """What a top-level statement defines. `None` stands for one that is there for its effect."""
    match node:
        case ast.FunctionDef() | ast.ClassDef() if not any("register" in ast.unparse(d) for d in node.decorator_list):
            return [node.name]
        case ast.Assign(targets=[ast.Name(name)]) | ast.AnnAssign(target=ast.Name(name)):
            return [name]
        case ast.Import() | ast.ImportFrom() if getattr(node, "module", None) != "__future__":
            return [_bound_name(alias) for alias in node.names]
    return [None]


class _Module:
    """A source file, and which of its top-level names are needed so far."""

    def __init__(self, file: Path, source: str) -> None:
        self.file, self.lines = file, source.splitlines(keepends=True)
        self.statements = {node: _defined_names(node) for node in ast.parse(source).body}
        self.kept: set[str | None] = set()

    def roots(self) -> list[str | None]:
        classes = [node.name for node in self.statements if isinstance(node, ast.ClassDef)]
        return [None, *(classes if _flat_name(self.file) == ENTRY else [])]

    def keep(self, name: str | None) -> list[tuple[Path, str | None]]:
        """Keep what defines `name`, and return the names, each with its file, that this needs in turn."""
        if name in self.kept:
            return []
        self.kept.add(name)
        needed: list[tuple[Path, str | None]] = []
        for statement in (node for node, names in self.statements.items() if name in names):
            for node in ast.walk(statement):
                if isinstance(node, ast.Name):
                    needed.append((self.file, node.id))
                elif isinstance(node, ast.ImportFrom) and node.level:
                    aliases = [alias for alias in node.names if node is not statement or _bound_name(alias) == name]
                    needed += [(self._imported(node.level, str(node.module)), alias.name) for alias in aliases]
        return needed

    def text(self) -> str:
        text, start = "", 0
        for node, names in self.statements.items():
            gap = "".join(self.lines[start : node.lineno - 1])
            whole, start = "".join(self.lines[start : node.end_lineno]), node.end_lineno or 0
            if self.kept.issuperset(names):
                text += whole
            elif isinstance(node, ast.Import | ast.ImportFrom):
                trimmed = copy.copy(node)
                trimmed.names = [alias for alias in node.names if _bound_name(alias) in self.kept]
                text += gap + (f"{ast.unparse(trimmed)}\n" if trimmed.names else "")
        text = re.sub(r"\n{3,}(?=from |import )", "\n\n", re.sub(r"\n{4,}", "\n\n\n", text))
        text = re.sub(r"\n{3}(?= )", "\n\n", text)
        return re.sub(
            r"^( *from )(\.+)([\w.]+)(?= import )",
            lambda match: f"{match[1]}.{_flat_name(self._imported(len(match[2]), match[3]))}",
            text,
            flags=re.MULTILINE,
        )

    def _imported(self, level: int, module: str) -> Path:
        return self.file.parents[level - 1].joinpath(*module.split(".")).with_suffix(".py")
