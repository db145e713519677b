"""Rules about the source that neither ruff nor import-linter checks."""

import ast
import collections
import functools
import re
import tomllib
from pathlib import Path

ROOT = Path(__file__).parent.parent
PACKAGE = ROOT / "src" / "rowdelta"


@functools.cache
def parsed(folder):
    return {path: ast.parse(path.read_text()) for path in sorted(folder.rglob("*.py"))}


def imported_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = "." * node.level + (node.module or "")
            yield from (f"{module}.{alias.name}" for alias in node.names)


def test_private_names_of_dependencies_stand_in_one_package():
    """ruff finds attribute access. This finds imports, and names in strings."""
    found = []
    for path, tree in parsed(PACKAGE).items():
        if path.parent.name == "_compat" or path.name == "_moved.py":
            continue
        for name in imported_names(tree):
            if "._" in name and not name.startswith("rowdelta"):
                found.append((path.name, name))
        own = {node.name for node in tree.body if isinstance(node, ast.FunctionDef)}
        strings = {str(node.value) for node in ast.walk(tree) if isinstance(node, ast.Constant)}
        for text in strings - own:
            if re.fullmatch(r"_(?!rowdelta|packed_)[a-z]\w*", text):
                found.append((path.name, text))
    assert found == []


def test_only_one_file_patches_torch():
    """No other assigns to anything that it has imported from torch, TorchRec or FBGEMM."""
    found = set()
    for path, tree in parsed(PACKAGE).items():
        foreign = {"pytree"} | {
            alias.asname or alias.name.partition(".")[0]
            for node in ast.walk(tree)
            if isinstance(node, ast.Import | ast.ImportFrom)
            for alias in node.names
            if getattr(node, "module", alias.name).startswith(("torch", "fbgemm"))
        }
        for target in assigned_objects(tree):
            if re.match(r"\w*", ast.unparse(target))[0] in foreign:
                found.add(path.name)
    assert found == {"patches.py"}


def assigned_objects(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
            yield node.value
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("setattr", "assign"):
            yield from node.args[:1]


def test_each_folder_can_be_taken_in_at_a_glance():
    modules = (path for path in parsed(PACKAGE) if not path.name.startswith("__"))
    sizes = collections.Counter(path.parent for path in modules)
    assert [folder.name for folder, size in sizes.items() if size > 12] == []


def test_each_subfolder_has_its_place_in_the_order_of_imports():
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]
    ordered = {
        f"{contract['containers'][0]}.{name}"
        for contract in contracts["contracts"]
        for name in re.findall(r"\w+", " ".join(contract.get("layers", [])))
    }
    folders = {path.parent.relative_to(PACKAGE.parent) for path in parsed(PACKAGE)}
    assert {".".join(folder.parts) for folder in folders} - ordered == {"rowdelta"}


def test_every_class_and_module_says_what_it_is_for():
    silent = [
        (path.name, getattr(node, "name", "the module"))
        for path, tree in parsed(PACKAGE).items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Module | ast.ClassDef) and not ast.get_docstring(node)
    ]
    assert silent == []


def test_every_new_tensor_names_its_device():
    """Then torch's default device, which the suites set in order to run on one, hides no fault."""
    factories = "arange|as_tensor|asarray|empty|empty_strided|eye|full|ones|rand.?|tensor|zeros"
    found = [
        f"{path.name}:{node.lineno}"
        for path, tree in parsed(PACKAGE).items()
        if path.parent.name != "demo"
        for node in ast.walk(tree)
        if isinstance(node, ast.Call)
        and re.fullmatch(rf"torch\.({factories})", ast.unparse(node.func))
        and "device" not in [keyword.arg for keyword in node.keywords]
    ]
    assert found == []


def test_tests_share_code_through_support_alone():
    shared = {
        name
        for tree in parsed(ROOT / "tests").values()
        for name in imported_names(tree)
        if name.startswith((".", "test"))
    }
    assert shared and [name for name in shared if not name.startswith("tests.support.")] == []
