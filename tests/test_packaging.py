"""What is shipped, that it installs on other machines, and that it runs away from the checkout."""

import ast
import json
import os
import shlex
import shutil
import site
import subprocess
import sys
import tomllib
import venv
import zipfile
from pathlib import Path

import pytest

from tests import ROOT

LINUX, ARM_LINUX, MAC = "x86_64-manylinux_2_28", "aarch64-manylinux_2_28", "aarch64-apple-darwin"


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


@pytest.fixture
def checkout(tmp_path):
    for name in ("Makefile", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    return tmp_path


def installs(target, checkout):
    """The arguments of each `pip install` that `make` would run."""
    commands = run("make", "--dry-run", target, cwd=checkout).splitlines()
    return [shlex.split(line.partition("pip install")[2]) for line in commands if "pip install" in line]


def test_the_demo_leaves_the_development_tools_to_the_tests(checkout):
    torch_alone, project = installs("demo", checkout)
    assert project == ["-e", "."]
    assert installs("test", checkout) == [torch_alone, project, ["-e", ".[dev]"]]

    (checkout / ".venv").mkdir()
    run("make", "--touch", "demo", cwd=checkout)
    assert installs("demo", checkout) == []
    assert installs("test", checkout) == [["-e", ".[dev]"]]


def resolve(checkout, requirements, platform, python, *options):
    """What uv makes of the project and `requirements`, from the metadata on pip's index.

    pip itself reads markers as this machine's, downloads whole wheels, and may find a CPU build on disk.
    """
    uv = pytest.importorskip("uv").find_uv_bin()
    listed = run(sys.executable, "-m", "pip", "config", "list", cwd=checkout).splitlines()
    settings = {key: ast.literal_eval(value) for key, value in (line.split("=", 1) for line in listed)}
    environment = os.environ | {"MACOSX_DEPLOYMENT_TARGET": "14.0"}
    for section in ("global", "install", ":env:"):
        for setting, variable in (("index-url", "UV_DEFAULT_INDEX"), ("cert", "SSL_CERT_FILE")):
            if value := settings.get(f"{section}.{setting}"):
                environment[variable] = value
    command = [uv, "pip", "compile", "pyproject.toml", "-", "--no-config", "--only-binary", ":all:", *options]
    command += ["--python", sys.executable, "--python-platform", platform, "--python-version", python]
    done = subprocess.run(
        command, input="\n".join(requirements), cwd=checkout, env=environment, capture_output=True, text=True
    )
    if done.returncode and "Failed to fetch" in done.stderr:
        pytest.skip(f"the package index did not answer: {done.stderr}")
    return done


@pytest.mark.parametrize(
    "python", ["3.11", *(pytest.param(version, marks=pytest.mark.slow) for version in ("3.12", "3.13"))]
)
@pytest.mark.parametrize("platform", [LINUX, ARM_LINUX, MAC])
def test_the_pins_resolve(checkout, platform, python):
    torch_alone, *_ = installs("test", checkout)
    done = resolve(checkout, torch_alone, platform, python, "--extra", "dev")

    assert done.returncode == 0, done.stderr
    # Otherwise the index gave a CPU build, which puts no limit on Triton.
    assert ("nvidia-cudnn" in done.stdout) == (platform != MAC)


def test_a_triton_that_torch_refuses_does_not_resolve(checkout):
    torch_alone, *_ = installs("test", checkout)
    done = resolve(checkout, [*torch_alone, "triton==3.6.0"], LINUX, "3.11")

    assert "No solution" in done.stderr and "triton==3.6.0" in done.stderr


@pytest.mark.parametrize(
    "releases",
    [["torch==2.11.0", "transformers==5.17.0", "numpy==2.5.2"], ["torch==2.16.0", "transformers==5.27.*"]],
    ids=["oldest", "newest"],
)
def test_the_supported_releases_resolve(checkout, releases):
    done = resolve(checkout, releases, LINUX, "3.12")

    assert done.returncode == 0, done.stderr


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
