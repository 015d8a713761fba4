"""Finds the package that a file belongs to, and imports it there."""

import ast
import importlib
import re
import sys
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType

from attnspec.core.installed import is_installed
from attnspec.loading.scripts import NAMED, Script, sparing_scripts

ROOT_MARKS = (".git", "pyproject.toml", "setup.py")
ABSOLUTE_IMPORT = re.compile(rb"^\s*(?:from|import) +(\w+)", re.MULTILINE)


def relative_reach(file: Path, seen: set[Path]) -> Path:
    """The folder above the highest package that its relative imports reach, or those of what they import."""
    reach = file.parent
    if file in seen or file.suffix != ".py" or not file.is_file():
        return reach
    seen.add(file)
    source = file.read_bytes()
    for node in ast.walk(ast.parse(source, str(file))) if re.search(rb"from\s*\.", source) else ():
        if isinstance(node, ast.ImportFrom) and 0 < node.level < len(file.parents):
            base = file.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            modules = [Path(f"{base}.py"), base / "__init__.py", *(base / f"{n.name}.py" for n in node.names)]
            reaches = [reach, file.parents[node.level], *(relative_reach(other, seen) for other in modules)]
            reach = min(reaches, key=lambda folder: len(folder.parts))
    return reach


def search_path(file: Path) -> list[Path]:
    """The folder that its dotted name starts from, then the others where its imports may be."""
    root = relative_reach(file, set())
    while (root / "__init__.py").is_file() and root != root.parent:
        root = root.parent
    top = next((up for up in file.parents if any((up / mark).exists() for mark in ROOT_MARKS)), None)
    above = [up for up in file.parents if top is None or up.is_relative_to(top)]
    names = {name.decode() for name in ABSOLUTE_IMPORT.findall(file.read_bytes())} - sys.stdlib_module_names
    homes = [
        folder
        for up in above
        for folder in (up, up / "src")
        if (top and up == top and folder.is_dir())
        or any((folder / name).is_dir() or (folder / f"{name}.py").is_file() for name in names)
    ]
    return list(dict.fromkeys([root, file.parent, *homes, Path.cwd()]))


def import_file(file: Path, *, whole: bool = True) -> ModuleType:
    """Import it as its own programs would: beside its siblings, and inside its package."""
    file = file.resolve()
    root, *others = search_path(file)
    sys.path[:] = [str(root), *(entry for entry in sys.path if entry != str(root))]
    sys.path += [str(folder) for folder in others if str(folder) not in sys.path]
    importlib.invalidate_caches()
    folders = [up for up in reversed(file.parents) if up != root and up.is_relative_to(root)]
    if not (whole or is_installed(file)):
        NAMED.update([file, *(folder / "__init__.py" for folder in folders)])
    package = None
    with sparing_scripts():
        for folder in folders:
            package = import_part(folder, package)
        return package if package and file.name == "__init__.py" else import_part(file, package)


def import_part(path: Path, package: ModuleType | None) -> ModuleType:
    """Import a file or a folder under its own name, unless another module has that."""
    stem = (path.name if path.is_dir() else path.stem).replace(".", "_")
    name = f"{package.__name__}.{stem}" if package else stem
    file = path / "__init__.py" if path.is_dir() else path
    if not (package or file.is_file()) and (rival := PathFinder.find_spec(name)) and rival.origin:
        name += "_target"  # a bare folder must not hide a library
    while (loaded := sys.modules.get(name)) is not None:
        places = [*getattr(loaded, "__path__", ()), getattr(loaded, "__file__", None)]
        if any(place and Path(place).resolve() == path for place in places):
            return loaded
        name += "_target"  # such as a user's own random.py
    if file.is_file():
        spec = spec_from_file_location(name, file, loader=Script(name, file) if file in NAMED else None)
        assert spec is not None
    else:
        spec = ModuleSpec(name, None)
    spec.submodule_search_locations = [str(path)] if path.is_dir() else None
    module = sys.modules[name] = module_from_spec(spec)
    try:
        if spec.loader:
            spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    if package:
        vars(package).setdefault(stem, module)
    return module


def import_named(name: str) -> ModuleType:
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))
    locations = None
    for part in name.split("."):  # found without importing, which would run the packages whole
        if (spec := PathFinder.find_spec(part, locations)) is None:
            break
        if spec.origin:
            NAMED.add(Path(spec.origin).resolve())
        locations = list(spec.submodule_search_locations or ())
    with sparing_scripts():
        return importlib.import_module(name)
