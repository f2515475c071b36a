"""Imports point one way, and go through each folder's declared interface."""

import ast
import importlib
from pathlib import Path

import padless

# A part may import those on earlier lines. Any part of `ops` that is not named is an op.
LAYERS = [
    {"_torch", "_native"},
    {"_backend"},
    {"_core"},
    {"ops.segments"},
    {"ragged"},
    {"ops"},
    {"nn", "optim"},
    {"columns"},
    {"distributed"},
    {"compat"},
    {"bench"},
]
LEVEL = {part: level for level, parts in enumerate(LAYERS) for part in parts}
ROOT = Path(padless.__file__).parent


def is_module(name):
    path = ROOT.parent.joinpath(*name.split("."))
    return path.is_dir() or path.with_suffix(".py").exists()


def imports():
    """For each import of padless: the importer's path as names, the module, and the name taken."""
    for path in sorted(set(ROOT.rglob("*.py")) - {ROOT / "__init__.py"}):
        own = path.relative_to(ROOT).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text())):
            found = []
            if isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{path} has a relative import"
                for alias in node.names:
                    whole = f"{node.module}.{alias.name}"
                    found.append((whole, None) if is_module(whole) else (node.module, alias.name))
            elif isinstance(node, ast.Import):
                found = [(alias.name, None) for alias in node.names]
            for module, name in found:
                first, *rest = module.split(".")
                if first == "padless":
                    yield own, tuple(rest), name


IMPORTS = list(imports())


def part_of(names):
    return ".".join(names[:2] if names[:1] == ("ops",) else names[:1])


def level_of(part):
    # The package itself brings in every part.
    return LEVEL.get(part, LEVEL.get(part.split(".")[0], len(LAYERS)))


def test_imports_point_one_way():
    assert len(IMPORTS) > 500
    wrong = []
    for own, module, _ in IMPORTS:
        mine, theirs = part_of(own), part_of(module)
        allowed = mine == theirs or mine == "bench" or level_of(theirs) < level_of(mine)
        if not allowed and not level_of(theirs) == level_of(mine) == LEVEL["ops"]:
            wrong.append(f"{'/'.join(own)} imports {theirs}")
    assert wrong == []


def test_no_two_ops_depend_on_each_other():
    pairs = {(part_of(own), part_of(module)) for own, module, _ in IMPORTS}
    pairs = {(a, b) for a, b in pairs if a != b and a.startswith("ops.") and b.startswith("ops.")}
    assert pairs
    while leaves := {b for _, b in pairs} - {a for a, _ in pairs}:
        pairs = {(a, b) for a, b in pairs if b not in leaves}
    assert pairs == set()


def test_a_private_module_is_imported_only_from_within_its_folder():
    wrong = [
        f"{'/'.join(own)} imports {'.'.join(module)}"
        for own, module, _ in IMPORTS
        for depth, name in enumerate(module)
        if name.startswith("_") and own[:depth] != module[:depth]
    ]
    assert wrong == []


def test_another_folder_takes_only_the_names_that_a_package_declares():
    wrong = []
    for own, module, name in IMPORTS:
        if name and module and ROOT.joinpath(*module).is_dir() and own[: len(module)] != module:
            declared = getattr(
                importlib.import_module(".".join(("padless", *module))), "__all__", None
            )
            if name.startswith("_") or (declared is not None and name not in declared):
                wrong.append(f"{'/'.join(own)} imports {name} from {'.'.join(module)}")
    assert wrong == []
