"""What is shipped, and that it runs away from the checkout."""

import json
import os
import shutil
import site
import subprocess
import sys
import tomllib
import venv
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def package_files():
    """Every file of the installed package, by its installed name."""
    return {
        str(Path(folder, name).relative_to(ROOT))
        for folder, _, names in os.walk(ROOT / "ruda_compile", followlinks=True)
        for name in names
        if "__pycache__" not in folder
    }


def test_every_subpackage_is_listed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {".".join(Path(name).parent.parts) for name in package_files() if name.endswith(".py")}
    assert set(listed) == found


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a repository of its own, so that building leaves nothing in the checkout."""
    copy = tmp_path_factory.mktemp("repository")
    for name in ("ruda_compile", "passes", "templates"):
        shutil.copytree(ROOT / name, copy / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for file in (ROOT / "pyproject.toml", *ROOT.glob("*.md")):
        shutil.copy(file, copy)
    run("git", "init", cwd=copy)
    run("git", "add", ".", cwd=copy)
    run("git", "-c", "user.name=Test", "-c", "user.email=test@example.com", "commit", "-m", "All", cwd=copy)
    return copy


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    # This builds the source archive first, and the wheel from that.
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, cwd=repository)
    return next(folder.glob("*.whl"))


@pytest.mark.slow
def test_the_wheel_holds_the_whole_package_and_nothing_else(wheel):
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == package_files()


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_trains(origin, wheel, repository, tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    python = tmp_path / "env" / "bin" / "python"
    packages = Path(run(python, "-c", "import site; print(site.getsitepackages()[0])", cwd=tmp_path).strip())
    # Borrows torch and the rest. Path files are not read in turn, so an editable install stays hidden.
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    source = wheel if origin == "wheel" else f"git+{repository.as_uri()}"
    flags = ["--no-deps", "--no-build-isolation", "--ignore-installed"]
    run(python, "-m", "pip", "install", *flags, source, cwd=tmp_path)

    location = run(python, "-c", "import ruda_compile; print(ruda_compile.__file__)", cwd=tmp_path)
    output = run(python.with_name("ruda-compile"), "train", "--steps", 10, "--json", cwd=tmp_path)

    assert location.startswith(str(packages))
    losses = [json.loads(line)["loss"] for line in output.splitlines()]
    assert losses[-1] < losses[0]
