"""Imports run one way, and the library loads no more than it needs."""

import re
import subprocess
import sys
import tomllib
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import add_nbs
from add_nbs.fingerprints import imported_modules

TOP = Path(__file__).parents[1]
MODULES = sorted(
    ".".join(path.relative_to(TOP).with_suffix("").parts) for path in TOP.glob("add_nbs/**/[!_]*.py")
)
PLUMBING = {"errors", "files", "fingerprints", "isolation", "mixture", "style"}
METHOD = {"kernels", "priors", "networks", "training"}
MAY_IMPORT = {
    **dict.fromkeys([*PLUMBING, "data", "kernels", "priors", "tables"], set()),
    "networks": {"priors"},
    "training": {"kernels", "priors", "networks"},
    "baselines": METHOD | {"data"},
    "sampling": METHOD,
    "compact": METHOD | {"sampling"},
    "converted": METHOD,
    "nn": {"converted"},
    "estimator": METHOD | {"compact", "sampling", "tables"},
    "commands": {"data", "estimator", "tables", "training"},
    "experiments": METHOD | {"data", "baselines", "sampling", "compact", "estimator", "tables", "converted"},
    "cli": {"commands", "estimator", "experiments"},
}


@pytest.mark.parametrize("module", MODULES)
def test_imports_run_one_way(module):
    package = module.split(".")[1]
    used = {name.split(".")[1] for name in imported_modules(module)} - {""}
    assert used <= MAY_IMPORT[package] | PLUMBING | {package}


def test_no_modules_import_each_other():
    TopologicalSorter({module: imported_modules(module) for module in MODULES}).prepare()  # or CycleError


@pytest.mark.parametrize("name", add_nbs.__all__)
def test_each_public_name_is_at_its_home(name):
    assert getattr(add_nbs, name).__name__ == name


def test_imports_are_seen():
    assert "add_nbs.priors.scales" in imported_modules("add_nbs.networks.resnet")


def loaded_by(code):
    script = f"{code}\nimport sys; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", script], text=True).split())


def test_help_needs_nothing_heavy():
    assert not {"torch", "numba", "pandas", "numpy"} & loaded_by("import add_nbs.cli as c; c.parser()")


def test_no_module_needs_the_notebook_tools_or_an_optional_library():
    kernels = [
        f"add_nbs.training.gpu.{name}" for name in ("tiles", "streams", "losses", "resnet", "horseshoe")
    ]
    optional = [*kernels, "add_nbs.experiments.control.environments"]
    loaded = loaded_by("import " + ", ".join(module for module in MODULES if module not in optional))
    assert (
        not {
            "gymnasium",
            "nbdev",
            "fastcore",
            "IPython",
            "pooch",
            "dask",
            "distributed",
            "jax",
            "arviz_stats",
        }
        & loaded
    )
    assert not {"catboost", "pytabkit", "onnx", "onnxscript", "onnxruntime", "triton"} & loaded


def test_the_conda_environment_lists_every_dependency():
    project = tomllib.loads((TOP / "pyproject.toml").read_text())["project"]
    conda = (TOP / "environment.yml").read_text().replace("-base", "").replace("pytorch-cpu", "torch")
    listed = set(re.findall(r"- (\S+)", conda))
    needed = [*project["dependencies"], *project["optional-dependencies"]["dev"]]
    assert {requirement.split()[0] for requirement in needed} <= listed
