import ast
from pathlib import Path

import padless

# A part may import those on earlier lines.
LAYERS = [
    {"_torch", "_native"},
    {"_backend"},
    {"_core"},
    {"ops", "ragged"},
    {"nn", "optim"},
    {"columns"},
    {"distributed"},
    {"compat"},
    {"bench"},
]
LEVEL = {part: level for level, parts in enumerate(LAYERS) for part in parts}
ROOT = Path(padless.__file__).parent


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        # The package itself, or a name that it exports, brings in every part.
        yield from ([*name.split("."), ""][1] for name in names if name.split(".")[0] == "padless")


def test_imports_point_one_way():
    files = [path for path in ROOT.rglob("*.py") if path != ROOT / "__init__.py"]
    wrong = []
    for path in files:
        own = path.relative_to(ROOT).parts[0].removesuffix(".py")
        for part in set(imported_parts(path)) - {own}:
            if own != "bench" and LEVEL.get(part, len(LAYERS)) > LEVEL[own]:
                wrong.append(f"{path.relative_to(ROOT)} imports padless.{part}")
    assert len(files) > 50
    assert wrong == []
