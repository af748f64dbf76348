"""The Python package, read from its source."""

import tomllib
from collections.abc import Iterator
from pathlib import Path

import griffe


def is_public(member: griffe.Object | griffe.Alias) -> bool:
    if not member.is_alias and member.is_module:
        return not member.name.startswith("_")
    return member.is_public and member.name != "__all__"


def named_types(member: griffe.Object) -> Iterator[str]:
    """The paths of what a member's annotations mention."""
    annotations = [getattr(member, "annotation", None)]
    if isinstance(member, griffe.Function):
        annotations += [parameter.annotation for parameter in member.parameters]
    for annotation in annotations:
        if isinstance(annotation, griffe.Expr):
            parts = annotation.iterate(flat=True)
            yield from (part.canonical_path for part in parts if isinstance(part, griffe.ExprName))


def describe(member: griffe.Object) -> str:
    if isinstance(member, griffe.Function):
        return "".join(f"@{label} " for label in sorted(member.labels)) + f"def {member.signature()}"
    if isinstance(member, griffe.Class):
        return f"class({', '.join(map(str, member.bases))})"
    if isinstance(member, griffe.Attribute):
        is_constant = "module-attribute" in member.labels and member.value is not None
        return f"= {member.value}" if is_constant else str(member.annotation or "attribute")
    return "module"


def surface(root: Path) -> Iterator[str]:
    """What is exported, and the private types that it takes or returns."""
    package = griffe.load("oxcl", search_paths=[root / "python"], allow_inspection=False)
    assert isinstance(package, griffe.Module)
    seen: dict[str, str] = {}
    mentioned: set[str] = set()

    def walk(name: str, member: griffe.Object | griffe.Alias) -> Iterator[str]:
        target = member.final_target if isinstance(member, griffe.Alias) else member
        # Only the package can call a constructor that takes the extension's objects.
        if target.name == "__init__" and any(path.startswith("oxcl._native") for path in named_types(target)):
            return
        if target.is_class and seen.setdefault(target.path, name) != name:
            yield f"{name}: {seen[target.path]}"
            return
        seen.setdefault(target.path, name)
        yield f"{name}: {describe(target)}"
        mentioned.update(named_types(target))
        if target.is_module or target.is_class:
            children = [child for child in target.all_members.values() if is_public(child)]
            # The fields of a named tuple have an order. Nothing else does.
            if "NamedTuple" not in describe(target):
                children.sort(key=lambda child: (child.is_module, child.name))
            for child in children:
                yield from walk(f"{name}.{child.name}", child)

    yield from walk("oxcl", package)
    while ours := sorted(path for path in mentioned if path.startswith("oxcl.")):
        mentioned.clear()
        for path in ours:
            member = package[path.removeprefix("oxcl.")]
            if member.canonical_path not in seen:
                yield from walk(f"(private) {member.name}", member)

    project = tomllib.loads((root / "pyproject.toml").read_text())["project"]
    yield f"requires-python {project['requires-python']}"
    for group, points in {"console_scripts": project["scripts"], **project["entry-points"]}.items():
        yield from (f"entry point {group}: {name}" for name in points)
