"""What the source imports is declared, and what is private to Ray is in one file."""

import ast
import re
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
DECLARED = {canonicalize_name(r.name): r for r in map(Requirement, PROJECT["dependencies"])}
PRIVATE_TO_RAY = re.compile(r"\bray[\w.]*(\.| import )_[a-z]|__ray_[a-z]|__internal_[a-z]")


def files(*packages):
    return [path for package in packages for path in (ROOT / package).rglob("*.py")]


def test_every_library_that_is_imported_is_declared():
    modules = set()
    for path in files("cluster", "serving"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                modules |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                modules.add(node.module)
    # A CUDA build of torch brings the Triton that it was built with.
    ours = {*sys.stdlib_module_names, "cluster", "serving", "triton"}
    libraries = {module.partition(".")[0] for module in modules} - ours
    providers = metadata.packages_distributions()
    assert {canonicalize_name(providers[name][0]) for name in libraries} <= DECLARED.keys()


@pytest.mark.parametrize("name", ["ray", "transformers", "numba"])
def test_the_next_minor_version_after_the_tested_one_is_not_allowed(name):
    tested = Version(re.search(rf"(?m)^{name}==(.*)", (ROOT / "constraints.txt").read_text())[1])
    assert tested in DECLARED[name].specifier
    assert Version(f"{tested.major}.{tested.minor + 1}") not in DECLARED[name].specifier


def test_rays_private_names_are_in_one_file():
    paths = files("cluster", "serving", "benchmarks", "tests")
    users = [path.name for path in paths if PRIVATE_TO_RAY.search(path.read_text())]
    assert users == ["compat.py"]
