"""An export that is killed, or can't write, leaves the old model or the new one."""

import errno
import itertools
import os
import shutil
import signal
import sys
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import transformers

import explorer
from explorer import ExplorerError
from explorer.training.staging import StagedFiles
from tests.helpers import h100s
from tests.training import assert_same_state, check_on, llama, tokens

CHANGES = {"os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.link", "os.symlink"}
SINGLE = {"model.safetensors": "single", "config.json": "one"}
SHARDS = {"a.safetensors": "a", "b.safetensors": "b", "model.safetensors.index.json": "index", "config.json": "two"}
NOTES = {"notes.txt": "mine"}


def seen(folder):
    return {file.name: file.read_text() for file in folder.iterdir() if file.is_file()}


def replace_files(folder, old, new):
    staged = StagedFiles(folder)
    for name, text in new.items():
        staged.append(name, text.encode())
    staged.commit(old)


def is_killed(at, work):
    """Run `work` in a process that gets SIGKILL before its change number `at` to the file system."""
    if not (child := os.fork()):
        count = itertools.count()
        sys.addaudithook(
            lambda event, _: event in CHANGES and next(count) == at and signal.raise_signal(signal.SIGKILL)
        )
        try:
            work()
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return bool(status)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(
    ("old", "new", "has_links"), [(SINGLE, SHARDS, True), (SHARDS, SINGLE, True), (SHARDS, SINGLE, False)]
)
def test_a_kill_before_any_change_leaves_the_old_files_or_the_new(tmp_path, monkeypatch, old, new, has_links):
    if not has_links:
        monkeypatch.setattr(os, "link", lambda *_: os.stat("/no/links"))
    ends = []
    for at in itertools.count():
        (folder := tmp_path / str(at)).mkdir()
        for name, text in (old | NOTES).items():
            (folder / name).write_text(text)
        killed, left = is_killed(at, partial(replace_files, folder, old, new)), seen(folder)
        whole = left in (old | NOTES, new | NOTES)
        assert whole or not (has_links or {"model.safetensors", "model.safetensors.index.json"} & left.keys())
        StagedFiles(folder).close()
        ends.append([old | NOTES, new | NOTES].index(seen(folder)))
        assert seen(folder) == left or not whole
        assert all(file.is_file() and not file.is_symlink() for file in folder.iterdir())
        if not killed:
            break
    assert ends == sorted(ends) and ends.count(0) > 3 and ends.count(1) > 3


def test_clearing_up_spares_what_is_not_abandoned(tmp_path):
    (tmp_path / ".export-settings").mkdir()
    (tmp_path / ".export-settings" / "mine").touch()
    (tmp_path / "blob").write_text("shared")
    (tmp_path / "config.json").symlink_to("blob")
    writing = StagedFiles(tmp_path)
    writing.append("other.safetensors", b"other")
    replace_files(tmp_path, (), SINGLE)
    writing.commit(())
    assert seen(tmp_path) == SINGLE | {"other.safetensors": "other", "blob": "shared"}
    assert (tmp_path / ".export-settings" / "mine").exists()


def every_state_loads(plan, root):
    """A copy of the folder before each change is what a kill would leave."""
    old, new, folder, copies = llama(), llama(rms_norm_eps=0.5), root / "tuned", []
    for parameter in new.parameters():
        parameter.data += 1
    explorer.export(explorer.parallelize(old, plan), folder, max_shard_size="80KB")
    model, watching = explorer.parallelize(new, plan), [True]

    def copy(event, _):
        if event == "os.rename" and watching and watching.pop():
            copies.append(shutil.copytree(folder, root / str(len(copies)), symlinks=True))
            watching.append(True)

    sys.addaudithook(copy)
    explorer.export(model, folder, max_shard_size="80KB")
    watching.clear()
    ends = set()
    for left in copies:
        theirs = transformers.AutoModelForCausalLM.from_pretrained(left)
        ends.add(is_new := theirs.config.rms_norm_eps == 0.5)
        assert_same_state(theirs, new if is_new else old)
        assert_same_state(explorer.parallelize(llama("meta"), plan, checkpoint=left), theirs)
        assert sorted(os.listdir(explorer.export(model, left, max_shard_size="80KB"))) == sorted(os.listdir(folder))
    assert ends == {False, True}


def unusable_paths(plan, root):
    model = explorer.parallelize(llama(), plan)
    (root / "loop").symlink_to("loop")
    (root / "file").touch()
    (root / "taken" / "config.json").mkdir(parents=True)
    for path in ("x" * 300, "x" * 300 + ".safetensors", "loop", "loop/a.safetensors", "file", "file/below", "taken"):
        with pytest.raises(ExplorerError, match="can't write"):
            explorer.export(model, root / path)
    full_disks = {
        "the disk has 10 B free": patch.object(shutil, "disk_usage", lambda _: SimpleNamespace(total=10**6, free=10)),
        "No space left. The old files": patch.object(os, "fsync", side_effect=OSError(errno.ENOSPC, "No space left")),
    }
    for message, full_disk in full_disks.items():
        with full_disk, pytest.raises(ExplorerError, match=message):
            explorer.export(model, root / "taken")
    assert os.listdir(root / "taken") == ["config.json"] and not list(root.glob(".export*"))


@pytest.mark.slow
def test_exports_that_do_not_finish(tmp_path):
    plan = explorer.solve(explorer.capture(llama("meta"), (), tokens(0)), h100s(1), recipe="fsdp")
    check_on(1, partial(every_state_loads, plan, tmp_path), partial(unusable_paths, plan, tmp_path))
