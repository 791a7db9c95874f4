import pytest

from ruda_compile.cli.folders import OutputFolder
from ruda_compile.errors import UsageError


def write(path, **files):
    folder = OutputFolder(path, "--out")
    folder.begin()
    for name, text in files.items():
        (folder.staging / name).write_text(text)
    folder.finish()


def visible_files(path):
    return {file.name: file.read_text() for file in path.iterdir() if not file.name.startswith(".")}


def test_checking_creates_nothing(tmp_path):
    OutputFolder(tmp_path / "a" / "b", "--out").check()
    assert not list(tmp_path.iterdir())


def test_a_second_run_replaces_the_first_and_keeps_the_users_files(tmp_path):
    write(tmp_path, weights="old", stale="old")
    (tmp_path / "notes").write_text("mine")
    write(tmp_path, weights="new")
    assert visible_files(tmp_path) == {"weights": "new", "notes": "mine"}


def test_a_users_file_is_not_replaced_even_in_our_folder(tmp_path):
    write(tmp_path, weights="old")
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(UsageError, match="notes was not written by ruda-compile"):
        write(tmp_path, weights="new", notes="ours")
    assert visible_files(tmp_path) == {"weights": "old", "notes": "mine"}


def test_an_unfinished_write_leaves_the_last_result_and_no_obstacle(tmp_path):
    write(tmp_path, weights="old")
    folder = OutputFolder(tmp_path, "--out")
    folder.begin()
    (folder.staging / "half").write_text("hal")
    assert visible_files(tmp_path) == {"weights": "old"}
    write(tmp_path, weights="new")
    assert visible_files(tmp_path) == {"weights": "new"}


@pytest.mark.parametrize(
    ("name", "message"), [(".", "did not write"), ("file", "Not a directory"), ("file/a", "Not a directory")]
)
def test_a_place_that_is_not_ours_is_refused(tmp_path, name, message):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(UsageError, match=message):
        OutputFolder(tmp_path / name, "--out").check()
