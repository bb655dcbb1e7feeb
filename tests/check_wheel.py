"""Build the wheel, install it outside the checkout, and use it there. Changes no file and needs no network.

The new environment gets links to the packages that the wheel asks for, and to no others. So the check fails on a
dependency that is not declared, and nothing is installed twice.
"""

import csv
import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import venv
import zipfile
from importlib.metadata import distribution, distributions
from pathlib import Path
from tempfile import TemporaryDirectory

from packaging.requirements import Requirement

TOP = Path(__file__).resolve().parents[1]
MODULES = sorted(path.relative_to(TOP) for path in TOP.glob("add_nbs/**/*.py"))
ENVIRONMENT = {k: v for k, v in os.environ.items() if not k.startswith(("ADD_NBS_", "PYTHONPATH"))}


def run(folder, *command):
    environment = ENVIRONMENT | {"ADD_NBS_OFFLINE": "1"}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, f"{' '.join(map(str, command))}\n{done.stdout}{done.stderr}"
    return done.stdout


def build(scratch):
    """The wheel, by way of the source archive, so that a file missing from either is noticed."""

    def backend(folder, hook):
        run(folder, sys.executable, "-c", f"import setuptools.build_meta as b; b.{hook}({str(scratch)!r})")

    source = scratch / "source"
    shutil.copytree(TOP / "add_nbs", source / "add_nbs", ignore=shutil.ignore_patterns("__pycache__"))
    for file in filter(Path.is_file, TOP.glob("[!.]*")):
        shutil.copy(file, source)
    backend(source, "build_sdist")
    (archive,) = scratch.glob("*.tar.gz")
    with tarfile.open(archive) as tar:
        tar.extractall(scratch, filter="data")
    backend(scratch / archive.name.removesuffix(".tar.gz"), "build_wheel")
    (wheel,) = scratch.glob("*.whl")
    return wheel


def check_contents(wheel):
    names = set(zipfile.ZipFile(wheel).namelist())
    shipped = {name for name in names if ".dist-info/" not in name}
    expected = {path.as_posix() for path in MODULES} | {"add_nbs/settings.ini"}
    assert shipped == expected, f"missing from the wheel, or not wanted in it: {sorted(shipped ^ expected)}"
    assert any(name.endswith("/LICENSE") for name in names)


def needed_by(package, extras, seen):
    """Every installed package that this one requires, directly or not."""
    for text in set(package.requires or []):
        need = Requirement(text)
        if need.marker and not any(need.marker.evaluate({"extra": extra}) for extra in ["", *extras]):
            continue
        found = distribution(need.name)
        assert need.specifier.contains(found.version, prereleases=True), f"{text}, but found {found.version}"
        if (key := (found.name, frozenset(need.extras))) not in seen:
            seen.add(key)
            yield found
            yield from needed_by(found, need.extras, seen)


def install(wheel, home):
    venv.create(home, symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", home / "bin" / "python"]
    run(home, *pip, "install", "--no-deps", "--no-index", wheel)
    (site,) = home.glob("lib/python*/site-packages")
    (ours,) = distributions(name="add-nbs", path=[str(site)])
    for package in needed_by(ours, [], set()):
        for name in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (site / name).is_symlink():
                (site / name).symlink_to(package.locate_file(name))
    return site


def lend_kernels(site):
    """Copy the kernels that the checkout has compiled. Numba trusts them if their source has the same time."""
    for module in MODULES:
        assert (site / module).read_bytes() == (TOP / module).read_bytes(), module
        shutil.copystat(TOP / module, site / module)
    for kernel in TOP.glob("add_nbs/**/__pycache__/*.nb[ic]"):
        shutil.copy(kernel, site / kernel.relative_to(TOP))


def importers(package):
    return [path for path in MODULES if f"\nimport {package}\n" in (TOP / path).read_text("utf-8")]


def use(home, work):
    kernels, adapters = importers("triton"), importers("gymnasium")
    assert {path.parent.name for path in kernels} == {"gpu"}  # all the rest must import without Triton
    assert [path.stem for path in adapters] == ["environments"]  # and without the `control` extra
    modules = [path for path in MODULES if path.name[0] != "_" and path not in kernels + adapters]
    names = ", ".join(".".join(path.with_suffix("").parts) for path in modules)
    where = run(work, home / "bin" / "python", "-c", f"import {names}; print(add_nbs.__file__)")
    assert Path(where.strip()).is_relative_to(home), where

    command = home / "bin" / "add-nbs"
    run(work, command, "reproduce", "add-fig2", "--profile", "quick", "--jobs", "1")
    for made in ("README.md", "add-fig2.png", "add-fig2.md", "results/add-fig2.csv"):
        assert (work / "figures" / "quick" / made).stat().st_size

    rows = [(i / 50, "abc"[i % 3], i / 25 + i % 3 + (i * 7 % 11) / 100) for i in range(100)]
    (work / "table.csv").write_text("x,kind,y\n" + "".join(f"{x},{kind},{y:.3f}\n" for x, kind, y in rows))
    small = ["--steps", "300", "--members", "1", "--depth", "2", "--width", "16"]
    files = ["--out", "model.safetensors", "--report", "report.html"]
    facts = json.loads(run(work, command, "fit", "table.csv", "--target", "y", "--json", *small, *files))
    assert (facts["task"], facts["rows"]) == ("regression", len(rows)), facts
    assert "<img" in (work / "report.html").read_text("utf-8")
    predicted = [
        *csv.DictReader(io.StringIO(run(work, command, "predict", "model.safetensors", "table.csv")))
    ]
    assert len(predicted) == len(rows)
    assert all(float(row["lower"]) < float(row["mean"]) < float(row["upper"]) for row in predicted)


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        scratch = Path(folder).resolve()
        wheel = build(scratch)
        check_contents(wheel)
        lend_kernels(install(wheel, scratch / "venv"))
        (scratch / "work").mkdir()
        use(scratch / "venv", scratch / "work")
        print(f"{wheel.name} installs and runs outside the checkout.")
