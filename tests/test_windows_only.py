"""What only Windows can show. Elsewhere tests/test_windows.py runs these under Wine."""

import zipfile

import psutil
import pytest

from modules.cli.main import run
from modules.errors import StorageError
from modules.formats import files
from modules.hardware.cores import windows_core_records, windows_cores
from tests.support.folders import small_folder


def test_a_file_that_stays_in_use_is_left_unchanged(tmp_path):
    (path := tmp_path / "preset.yaml").write_text("old")
    with path.open(), pytest.raises(StorageError, match="is unchanged"):
        files.write_atomically(path, "new")
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("name", ["notes/why?.txt", "notes/a:b", "models./a.gguf", "notes/nul.txt"])
def test_a_backup_with_a_name_that_windows_cannot_have_is_refused(tmp_path, capsys, name):
    backup = tmp_path / "a.zip"
    assert run(["backup", str(backup), "--data-dir", str(small_folder(tmp_path / "other", "heron"))]) == 0
    with zipfile.ZipFile(backup, "a") as packed:
        packed.writestr(name, "text")
    assert run(["restore", str(backup), "--data-dir", str(tmp_path / "data")]) == 1 and name in capsys.readouterr().err


def test_windows_lists_its_cores():
    cores = windows_cores(windows_core_records())
    assert len(cores) == psutil.cpu_count(logical=False) and sum(len(core.cpus) for core in cores) == psutil.cpu_count()
