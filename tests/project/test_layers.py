"""The rules of docs/architecture.md, checked on the source."""

import ast
import collections
import re

import pytest

from repository import FILES, OWN_NAMES, ROOT, SOURCE, imports, nodes_of, private_attributes

TORCH_FREE = ["_version", "_core", "_mesh", "_sharding", "_tree", "_containers", "tree", "_storage"]
LAYERS = [
    "_version",
    "_core",
    "_mesh",
    "_torch.placements",
    "_sharding",
    "_torch.version",
    "_torch.tracing",
    "_tree",
    "_containers",
    "tree",
    "_storage",
    "_torch",
    "_tensors",
    "_job",
    "_binding",
    "_outline",
    "_union",
    "_ops",
    "_objects",
    "_plan",
    "_restore",
    "_formats",
    "_transfer",
    "_link",
    "_save",
    "_checkpoint",
    "_training",
    "_display",
    "_cli",
    "dcp",
    "",
    "integrations",
]
# `Mesh.sharding` makes a value that holds its mesh, so these two modules know each other.
UPWARD = {"_mesh.mesh": {"_sharding.spec.NamedSharding", "_sharding.spec.P"}}
# The private names of a framework that its integration uses. Its tests in tests/real_stacks fail when one changes.
FRAMEWORK_NAMES = {"torchtitan": {"_is_valid_checkpoint", "_load_checkpoint", "_save_last_step", "_should_save"}}
FILE_SYSTEM = re.compile(
    r"(open|io\.open|io\.FileIO|torch\.load|pathlib|shutil|fcntl|tempfile|mmap|glob)\b"
    r"|os\.(?!environ|register_at_fork|getp?pid|_exit)"
)
# These use private names of their framework. A test fails when one of those changes.
WITH_A_FRAMEWORKS_NAMES = {
    "integrations.lightning._place",
    "integrations.lightning._run",
    "integrations.transformers._internals",
    "integrations.transformers._trainer_options",
}
each_file = pytest.mark.parametrize("file", FILES, ids=lambda file: str(file.relative_to(SOURCE)))


def module_of(file):
    return ".".join(file.relative_to(SOURCE).with_suffix("").parts)


def layer_of(module):
    """The place of the longest entry that the module lies in."""
    return LAYERS.index(max((name for name in LAYERS if f"{module}.".startswith(f"{name}.")), key=len, default=""))


@each_file
def test_a_module_imports_only_from_the_layers_above_it(file):
    layer = layer_of(module_of(file))
    is_torch_free = LAYERS[layer] in TORCH_FREE
    for name in imports(file):
        package, _, rest = name.partition(".")
        assert package, f"{name} is relative"
        if package == "fmesh":
            assert layer_of(rest) <= layer or rest in UPWARD.get(module_of(file), ()), name
        assert not is_torch_free or package not in ("torch", "numpy"), name
    assert not is_torch_free or not re.search(r"type: *ignore|\bcast\b", file.read_text())


@pytest.mark.parametrize("file", [file for file in FILES if "integrations" in file.parts], ids=module_of)
def test_an_integration_uses_only_the_public_api(file):
    assert not [name for name in imports(file) if name.startswith("fmesh._")]


def test_imports_are_seen_wherever_they_stand(tmp_path):
    lines = ["import a", "if TYPE_CHECKING:", " from b import c", "def f():", " import d.e", " from .g import h"]
    (file := tmp_path / "module.py").write_text("\n".join(lines))
    assert sorted(imports(file)) == [".g.h", "a", "b.c", "d.e"]


@each_file
def test_no_import_is_made_by_a_call(file):
    assert not re.search(r"\b(import_module|__import__)\b", file.read_text())


def test_no_two_classes_share_a_name():
    names = [node.name.lstrip("_") for file in FILES for node in nodes_of(file) if isinstance(node, ast.ClassDef)]
    assert [name for name, count in collections.Counter(names).items() if count > 1] == []


@each_file
def test_private_names_of_torch_occur_in_one_package(file):
    allowed = OWN_NAMES | FRAMEWORK_NAMES.get(file.stem, set())
    if module_of(file) not in WITH_A_FRAMEWORKS_NAMES:
        assert file.parent.name == "_torch" or not private_attributes(file) - allowed


def members_defined(files):
    nodes = [node for file in files for node in nodes_of(file)]
    found = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)}
    found |= {node.target.id for node in nodes if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name)}
    return found | {node.attr for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)}


@pytest.mark.parametrize("folder", sorted({file.parent for file in FILES}), ids=lambda folder: folder.name)
def test_a_package_leaves_the_private_members_of_others_alone(folder):
    files = [file for file in FILES if file.parent == folder]
    # Every Value sets its own fields with `_set`, and a namedtuple has `_fields` and `_replace`.
    foreign = OWN_NAMES - members_defined(files) - {"_set", "_fields", "_replace", "_getframe", "_exit"}
    foreign -= {"_timeout"} if folder.name == "_torch" else set()  # torch's options have a field of this name.
    for file in files:
        assert not private_attributes(file) & foreign, file
        assert not [name for name in imports(file) if re.fullmatch(r"fmesh\._\w+\..*\b_[^_]\w*", name)], file


def file_system_calls(file):
    nodes = nodes_of(file)
    names = [*imports(file), *(ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute))]
    names += [node.id for node in nodes if isinstance(node, ast.Name)]
    return [name for name in names if FILE_SYSTEM.match(name)]


def test_calls_of_the_file_system_are_recognised():
    assert {"os.open", "pathlib.Path"} <= set(file_system_calls(SOURCE / "_storage" / "posix.py"))


@each_file
def test_only_the_storage_package_calls_the_file_system(file):
    # The command sends its own output to the null device once a pipe has closed.
    # An integration cannot use that package, which is private.
    if module_of(file) != "_cli.__init__" and file.parent.name != "_storage" and "integrations" not in file.parts:
        # Paths are also values that can be saved, and staging maps memory that no file backs.
        calls = file_system_calls(file)
        exceptions = {"_outline.values": ("pathlib",), "_torch.pickles": ("pathlib",), "_tensors.staging": ("mmap",)}
        allowed = exceptions.get(module_of(file), ())
        assert not [name for name in calls if not name.startswith(allowed)]


def test_the_architecture_page_lists_the_rooms_in_order_and_names_files_that_exist():
    page = (ROOT / "docs" / "architecture.md").read_text()
    rooms = re.findall(r"`(_\w+)/`", page.partition("| Room |")[2].partition("\n## ")[0])
    assert list(dict.fromkeys(rooms)) == [name for name in LAYERS if name[:1] == "_" and (SOURCE / name).is_dir()]
    files = [file.as_posix() for file in [*FILES, *(ROOT / "tests").rglob("*.py"), *(ROOT / "examples").glob("*.py")]]
    named = re.findall(r"`([\w/]+\.py)`", page)
    assert [name for name in named if not any(file.endswith(f"/{name}") for file in files)] == []
