"""Other libraries are patched only through `upstream/`, and docs/architecture.md lists every patch."""

import ast
import importlib
import inspect
import re
import sys
from pathlib import Path
from types import FunctionType, ModuleType

import pytest

import kimi_hf
from kimi_hf.upstream import patches
from tests.support import ROOT

PACKAGE = Path(kimi_hf.__file__).parent
SOURCES = {
    path.relative_to(PACKAGE).as_posix(): path.read_text()
    for path in PACKAGE.rglob("*.py")
    if "kernel_repo" not in path.parts
}
SECTION = (ROOT / "docs" / "architecture.md").read_text().partition("## Patches of other")[2].partition("\n## ")[0]
ON_IMPORT, _, LATER = SECTION.partition("**At other moments**")
LIBRARIES = ("accelerate", "datasets", "kernels", "peft", "transformers", "trl")


def column(text, index):
    """What a table's column has in backticks."""
    rows = [line.strip("|").split("|") for line in text.splitlines() if line.startswith("|")]
    return {name for row in rows for name in re.findall(r"`([\w./]+)`", row[index])}


def files_with(pattern):
    return {name for name, source in SOURCES.items() if re.search(pattern, source, re.MULTILINE)}


def our_functions_in_libraries():
    """Each as its module, its path in that, and the function. It looks at all that is there, and not at our tables."""
    modules = [module for name, module in sys.modules.items() if name.partition(".")[0] in LIBRARIES]
    for module in modules:
        classes = {
            f"{name}.": x for name, x in vars(module).items() if isinstance(x, type) and x.__module__ == module.__name__
        }
        for prefix, owner in {"": module, **classes}.items():
            for name, member in vars(owner).items():
                function = member.__func__ if type(member) in (classmethod, staticmethod) else member
                if type(function) is FunctionType and function.__code__.co_filename.startswith(str(PACKAGE)):
                    yield module.__name__, prefix + name, function


def test_the_page_lists_what_an_import_wraps_and_each_is_wrapped_once():
    planned = {(module, path) for module, wrappers in patches._finder.wrappers.items() for path in wrappers}
    for module, _ in planned:
        importlib.import_module(module)
    found = list(our_functions_in_libraries())
    assert {(module, path) for module, path, _ in found} == planned
    names = {path.rpartition(".")[2] if module.startswith("trl.") else path for module, path in planned}
    assert names == column(ON_IMPORT, 0)
    assert [path for _, path, function in found if hasattr(function.__wrapped__, "guards_kimi_hf")] == []
    assert files_with(r"^\w+: Wrappers =") == column(ON_IMPORT, -1)


def test_the_page_lists_each_file_that_patches_at_another_moment():
    by_hand = {name for name in SOURCES if changes_to_libraries(name)}
    through_patches = files_with(r"\b(patch_during|override_methods)\(")
    assert (by_hand | through_patches) - {"upstream/patches.py"} == column(LATER, -1)


def changes_to_libraries(name):
    """Lists the lines that set an attribute of what another library defines, or use a tool that is made for that."""
    nodes = list(ast.walk(ast.parse(SOURCES[name])))
    imports = [x for x in nodes if isinstance(x, ast.Import) or (isinstance(x, ast.ImportFrom) and not x.level)]
    foreign = {(alias.asname or alias.name).partition(".")[0] for node in imports for alias in node.names} - {"sys"}

    def is_foreign(node):
        while isinstance(node, ast.Attribute | ast.Subscript):
            node = node.value
        return isinstance(node, ast.Name) and node.id in foreign

    targets = [x for x in nodes if isinstance(x, ast.Attribute) and not isinstance(x.ctx, ast.Load)]
    targets += [x.args[0] for x in nodes if isinstance(x, ast.Call) and getattr(x.func, "id", "") == "setattr"]
    tools = [at for at, line in enumerate(SOURCES[name].splitlines(), 1) if re.search("unittest|meta_path", line)]
    return [node.lineno for node in targets if is_foreign(node)] + tools


def test_no_file_outside_upstream_patches_by_hand():
    found = {name: changes_to_libraries(name) for name in SOURCES if not name.startswith("upstream/")}
    assert {name: lines for name, lines in found.items() if lines} == {}


def test_the_page_names_each_context_variable():
    assert files_with(r"ContextVar\(|threading\.local") == set(
        re.findall(r"`(\S+)`", LATER.partition("Two context")[2])
    )


@pytest.mark.parametrize("order", [("package", "copy"), ("copy", "package")])
@pytest.mark.parametrize("imported", ["before", "after"])
def test_the_package_and_a_checkpoints_copy_wrap_once_and_the_package_wins(order, imported, tmp_path, monkeypatch):
    (tmp_path / "a_library.py").write_text(
        "class Maker:\n    @classmethod\n    def make(cls, x):\n        return [cls, x]"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    if imported == "before":
        importlib.import_module("a_library")
    for who in (*order, *order):
        name = {"package": "kimi_hf.upstream.again", "copy": "transformers_modules.upstream_patches"}[who]
        code = ModuleType(name)
        exec(inspect.getsource(patches), vars(code))
        wrapper = code.around(lambda stock, cls, x, who=who: [*stock(cls, x), who])
        code.patch_on_import({"a_library": {"Maker.make": wrapper, "Absent.__init__": wrapper}})
    maker = importlib.import_module("a_library").Maker
    del sys.modules["a_library"]
    assert maker.make(1) == [maker, 1, "package"]
