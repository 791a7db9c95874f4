"""The kernel cache, under real processes and damaged disks."""

import errno
import os
import signal
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from ruda_compile.errors import BuildError
from ruda_compile.toolchain import cache
from ruda_compile.toolchain.cache import cache_directory, cached_file

# Stand-ins for the parent packages keep the children from importing torch, which takes seconds.
PRELUDE = f"""
import os, sys, time, types
from pathlib import Path
for name, folder in ("ruda_compile", {str(Path(cache.__file__).parents[1])!r}), (
    "ruda_compile.toolchain", {str(Path(cache.__file__).parent)!r}
):
    sys.modules[name] = types.ModuleType(name)
    sys.modules[name].__path__ = [folder]
from ruda_compile.toolchain.cache import Entry, cached_file, cached_files
"""

# No entry can be finished until both processes are building one, so a queue would time out.
SHARING_BUILDER = """
def produce(path):
    with open("builds", "a") as log:
        print(os.getpid(), file=log)
    deadline = time.monotonic() + 20
    while len(set(Path("builds").read_text().split())) < 2:
        assert time.monotonic() < deadline
        time.sleep(0.01)
    path.write_text(str(os.getpid()))

print(*(path.read_text() for path in cached_files([Entry([key], ".txt", produce) for key in "abcd"])))
"""

# As on a network disk, where a file that another process has open cannot be removed.
BUSY_DISK = """
def unlink(path, real=os.unlink, **options):
    if str(path).startswith(os.environ["RUDA_CACHE_DIR"]):
        raise OSError(16, "Device or resource busy")
    real(path, **options)

os.unlink = unlink
entry = cached_file(["key"], ".txt", lambda path: (time.sleep(0.2), path.write_text(str(os.getpid()))))
print(entry.read_text())
"""

KILLED_WRITER = """
Path.replace = lambda *_: os.kill(os.getpid(), 9)
cached_file(["key"], ".txt", lambda path: path.write_text("never published"))
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.setenv("RUDA_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def fetch(text, key=("key",)):
    return cached_file(key, ".txt", lambda path: path.write_text(text))


def start(script, folder):
    command = [sys.executable, "-c", PRELUDE + script]
    return subprocess.Popen(command, cwd=folder.parent, stdout=subprocess.PIPE, text=True)


def test_an_entry_is_produced_once_and_kept_private(folder):
    assert fetch("first") == fetch("second")
    assert fetch("third").read_text() == "first"
    assert all(stat.S_IMODE(path.stat().st_mode) & 0o077 == 0 for path in [folder, *folder.rglob("*")])


def test_keys_that_join_to_the_same_text_differ():
    assert fetch("one", ["ab", "c"]).read_text() != fetch("two", ["a", "bc"]).read_text()


def test_the_folder_follows_the_environment(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert cache_directory() == folder
    monkeypatch.delenv("RUDA_CACHE_DIR")
    assert cache_directory() == tmp_path / "xdg/ruda-compile"
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert cache_directory() == tmp_path / "home/.cache/ruda-compile"


@pytest.mark.parametrize("damage", ["", "con", "cOntent"])
def test_a_damaged_entry_is_rebuilt(damage):
    fetch("content").write_text(damage)
    assert fetch("content").read_text() == "content"


def test_a_failed_producer_leaves_no_entry():
    def produce(path):
        path.write_text("half")
        raise ValueError

    with pytest.raises(ValueError):
        cached_file(["key"], ".txt", produce)
    assert fetch("whole").read_text() == "whole"


def test_two_processes_share_the_work_and_build_each_entry_once(folder):
    builders = [start(SHARING_BUILDER, folder) for _ in range(2)]
    first, second = (builder.communicate(timeout=60)[0].split() for builder in builders)
    assert first == second
    assert set(first) == {str(builder.pid) for builder in builders}
    assert len((folder.parent / "builds").read_text().split()) == 4


def test_eight_processes_on_a_cold_key_survive_a_failing_clean_up(folder):
    builders = [start(BUSY_DISK, folder) for _ in range(8)]
    answers = {builder.communicate(timeout=60)[0] for builder in builders}
    assert [builder.returncode for builder in builders] == [0] * 8
    assert len(answers) == 1 and int(answers.pop()) in {builder.pid for builder in builders}


def test_a_writer_killed_with_the_lock_held_does_no_harm(folder):
    with start(KILLED_WRITER, folder) as writer:
        assert writer.wait(timeout=60) == -signal.SIGKILL
    assert fetch("whole").read_text() == "whole"


def test_a_folder_that_cannot_be_made_falls_back_to_a_shared_one(folder):
    folder.write_text("a file is in the way")
    assert fetch("first").is_relative_to(tempfile.gettempdir())
    with start("print(cached_file(['key'], '.txt', None).read_text())", folder) as reader:
        assert reader.communicate(timeout=60)[0] == "first\n"


def test_a_folder_that_others_can_write_is_not_trusted(folder):
    fetch("planted")
    folder.chmod(0o777)
    assert fetch("built").read_text() == "built"
    assert cache_directory() != folder


def test_a_folder_of_another_user_is_not_trusted(folder, monkeypatch):
    fetch("planted")
    real_stat = Path.stat

    def foreign_stat(path, **options):
        fields = list(real_stat(path, **options))
        fields[stat.ST_UID] += path == folder
        return os.stat_result(fields)

    monkeypatch.setattr(Path, "stat", foreign_stat)
    assert fetch("built").read_text() == "built"


@pytest.mark.parametrize("code", [errno.EROFS, errno.ENOSPC, errno.EBUSY], ids=errno.errorcode.get)
@pytest.mark.parametrize("operation", ["open", "replace"])
def test_a_disk_that_refuses_writes_still_serves_old_entries(folder, monkeypatch, code, operation):
    old, real = fetch("old", ["old"]), getattr(os, operation)

    def refuse(path, *args, **options):
        if str(path).startswith(str(folder)):
            raise OSError(code, os.strerror(code))
        return real(path, *args, **options)

    monkeypatch.setattr(os, operation, refuse)
    assert fetch("rebuilt", ["old"]) == old
    assert fetch("new").read_text() == "new"
    assert fetch("newer").read_text() == "new"


def test_a_full_cache_loses_the_entries_that_were_used_longest_ago(monkeypatch):
    paths = {key: fetch("x" * 100, [key]) for key in "abcd"}
    for day, key in enumerate("abc"):
        os.utime(paths[key].parent, (day * 86_400,) * 2)
    fetch("", ["a"])
    for limit, kept in (("3e-7", "acd"), ("0", "ad")):
        monkeypatch.setenv("RUDA_CACHE_GB", limit)
        cache._evict_once.cache_clear()
        fetch("", [limit])
        assert "".join(key for key, path in paths.items() if path.exists()) == kept


def test_a_size_that_is_no_number_is_refused(monkeypatch):
    monkeypatch.setenv("RUDA_CACHE_GB", "2 GB")
    with pytest.raises(BuildError, match="RUDA_CACHE_GB is '2 GB'"):
        fetch("first")
