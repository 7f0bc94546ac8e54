"""The commit protocol. tests/integration/test_checkpoint_processes.py kills real processes."""

import os

from support.toy_workloads import make_toy_config

import crossbeam


def test_checkpoint_files_are_synced_before_saved_json(tmp_path, monkeypatch):
    synced_inodes = []
    fsync = os.fsync

    def record_fsync(descriptor):
        synced_inodes.append(os.fstat(descriptor).st_ino)
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", record_fsync)
    crossbeam.train(make_toy_config(), tmp_path)

    saved_json_inode = (tmp_path / "saved.json").stat().st_ino
    commit_index = max(
        index for index, inode in enumerate(synced_inodes) if inode == saved_json_inode
    )
    checkpoint_inodes = {path.stat().st_ino for path in (tmp_path / "checkpoints").rglob("*")}
    assert checkpoint_inodes <= set(synced_inodes[: commit_index + 1])
