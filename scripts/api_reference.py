"""Write docs/api.md from the public names and their docstrings."""

import importlib
import inspect
import re
from pathlib import Path

import torch

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
INTRODUCTION = """# API reference

Every public name, with its signature. `help(name)` adds the arguments' meanings and an example.
Names that are not here are private, and so is the constructor of a class shown without arguments.
`scripts/api_reference.py` writes this page.
"""
# Each module, and the page that explains it.
MODULES = {
    "padless": "guide.md",
    "padless.nn": "guide.md#a-model",
    "padless.optim": "optimizers.md",
    "padless.columns": "columns.md",
    "padless.distributed": "distributed.md",
    "padless.compat.pytorch": "migrating.md#in-place-of-torchnnutilsrnn",
    "padless.compat.tensorflow": "tensorflow.md",
    "padless.compat.paddle": "migrating.md#paddle",
    "padless.compat.elasticdl": "migrating.md#elasticdl",
}
# What other libraries look for on a Ragged.
HOOKS = ("is_nested", "convert_to_tensors")
MADE_BY_PADLESS = ("padless.distributed", "padless.columns._state", "padless.columns._features")


def signature(function) -> str:
    """Without annotations, which make the lines too long to scan."""
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name not in ("self", "cls")]
    return re.sub(r"<(?:class '|function )(\w+).*?>", r"\1", str(inspect.Signature(bare)))


def entry(name: str, value, indent: str = "") -> str:
    summary = " ".join(inspect.cleandoc(value.__doc__ or "").split("\n\n")[0].split())
    made_by_padless = inspect.isclass(value) and (
        summary.startswith("See ") or value.__module__.startswith(MADE_BY_PADLESS)
    )
    arguments = "" if made_by_padless or not callable(value) else signature(value)
    return f"{indent}- `{name}{arguments}`{': ' if summary else ''}{summary}"


def members(cls: type, public: list) -> list[str]:
    """The documented methods and properties of a class and of its private bases."""
    if issubclass(cls, torch.optim.Optimizer):
        return []  # they are torch's
    found = {}
    for base in cls.__mro__:
        if base is not cls and (base in public or not base.__module__.startswith("padless")):
            break
        for name in vars(base):
            member = inspect.getattr_static(base, name)
            is_method = inspect.isfunction(member) or isinstance(member, classmethod | staticmethod)
            if not name.startswith("_") and (is_method or isinstance(member, property)):
                found.setdefault(name, getattr(base, name))
    # Ragged has some hundreds of Tensor's methods, which its own page sums up.
    own = {
        name: value
        for name, value in found.items()
        if value.__doc__ and name not in HOOKS and not value.__doc__.endswith(", within each row.")
    }
    return [entry(name, value, "  ") for name, value in own.items()]


def reference() -> str:
    lines = [INTRODUCTION]
    for name, page in MODULES.items():
        module = importlib.import_module(name)
        public = {item: getattr(module, item) for item in module.__all__}
        lines += [f"## `{name}`", "", f"Explained in [{page.partition('.')[0]}]({page}).", ""]
        for item, value in public.items():
            if not inspect.ismodule(value) and value.__module__.startswith("padless"):
                lines.append(entry(item, value))
                lines += members(value, list(public.values())) if inspect.isclass(value) else []
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(reference())
