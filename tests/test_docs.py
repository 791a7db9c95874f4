"""The manual's examples run as they are printed, and its links lead somewhere."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from ruda_compile.cli.train.resuming import read_run
from tests import ROOT

PAGES = [*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
FILE_NAME = re.compile(r"(?:#!.*\n)?# ([\w.]+\.\w+)\n")
SLURM_STUBS = {
    "scontrol": "echo 127.0.0.1",
    "srun": 'SLURM_PROCID=1 SLURM_LOCALID=0 "$@" & SLURM_PROCID=0 SLURM_LOCALID=0 "$@" && wait $!',
}


def shell(script, folder, commands=(), **variables):
    tools = folder / ".bin"
    tools.mkdir(exist_ok=True)
    modules = {"python": "", "ruda-compile": "-m ruda_compile", "torchrun": "-m torch.distributed.run"}
    own = {name: f'exec "{sys.executable}" {module} "$@"' for name, module in modules.items()}
    for name, text in (own | dict(commands)).items():
        (tools / name).write_text(f"#!/bin/sh\n{text}\n")
        (tools / name).chmod(0o755)
    environment = os.environ | {"PATH": f"{tools}:{os.environ['PATH']}", "PYTHONPATH": str(ROOT), **variables}
    done = subprocess.run(
        ["bash", "-ec", script],
        cwd=folder,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert done.returncode == 0, done.stdout
    return done.stdout


def run_page(page, folder, languages=("sh", "python")):
    """A block that opens with a file's name is saved, and the others run. `text` blocks quote the output."""
    blocks = BLOCK.findall((ROOT / page).read_text())
    output, python = "", []
    for language, code in [*(block for block in blocks if block[0] in languages), ("sh", "")]:
        if named := FILE_NAME.match(code):
            (folder / named[1]).write_text(code)
        elif language == "python":
            python.append(code)
        else:
            (folder / "example.py").write_text("\n".join(python))
            output += shell(f"python example.py\n{code}" if python else code, folder)
            python = []
    quoted = [line for language, text in blocks if language == "text" for line in text.splitlines()]
    patterns = {line: ".*".join(re.escape(part.strip()) for part in line.split("...")) for line in quoted}
    assert [line for line, pattern in patterns.items() if not re.search(pattern, output)] == [], output


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [
        "tutorial",
        "architecture",
        "how-to/fine-tune",
        "how-to/port-a-loop",
        "how-to/make-it-fit",
        "how-to/write-a-pass",
    ],
)
def test_a_page_runs_from_top_to_bottom(tmp_path, page):
    run_page(f"docs/{page}.md", tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", ["CONTRIBUTING", "docs/reference/compressed", "docs/reference/encoder-decoder"]
)
def test_a_pages_python_runs(tmp_path, page):
    run_page(f"{page}.md", tmp_path, ["python"])


@pytest.mark.slow
def test_a_run_starts_under_torchrun_on_two_nodes_and_goes_on_under_slurm(tmp_path):
    run_page("docs/how-to/several-nodes.md", tmp_path)

    def address():
        with socket.create_server(("127.0.0.1", 0)) as free:
            return {
                "MASTER_ADDR": "127.0.0.1",
                "MASTER_PORT": str(free.getsockname()[1]),
                "GLOO_SOCKET_IFNAME": "lo",
            }

    shell(
        "NODE=1 sh node.sh --steps 2 & NODE=0 sh node.sh --steps 2; wait $!", tmp_path, GPUS="1", **address()
    )
    slurm = {"SLURM_NTASKS": "2", "SLURM_NTASKS_PER_NODE": "1"}
    output = shell("bash job.sbatch --steps 3", tmp_path, SLURM_STUBS, **slurm, **address())

    assert "Resuming after step 2 of 3" in output
    assert read_run(tmp_path / "run" / "checkpoint").step == 3


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text())):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert broken == []


def test_every_file_that_a_page_names_exists():
    names = {
        name
        for page in PAGES
        for name in re.findall(r"`((?:\w+/)+\w+\.(?:py|j2|cpp\.j2))`", page.read_text())
    }
    assert len(names) > 10
    assert [
        name for name in names if not any(Path(top, name).exists() for top in (ROOT, ROOT / "ruda_compile"))
    ] == []
