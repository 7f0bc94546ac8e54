"""The description of one job, which the launcher passes to the job's supervisor."""

import dataclasses
import json
import re
from typing import Self

from crossbeam.cluster.snapshot_archive import SnapshotSpec
from crossbeam.storage.content_hash import hash_json

# The JSON key of each field whose name differs from it. A queued job keeps the JSON that it was
# submitted with, and may be started by a newer crossbeam, so the keys must not change.
_JSON_KEYS = {
    "launch_id": "launch",
    "snapshot": "project",
    "host_count": "hosts",
    "target_workdir": "target",
    "data_overrides": "data",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job:
    """One work unit: a crossbeam command, and what its supervisor needs to run it.

    Attributes:
        launch_id: Distinguishes this launch's reports and stop requests from earlier launches'.
        backend: The backend's name in the registry.
        workdir: The directory that holds the job's logs and status files.
        config: A recipe's name, or the config file's path relative to the snapshot.
        flags: The command's flags, other than `--config` and `--workdir`.
        snapshot: The project snapshot to run from. It is empty for a built-in recipe.
        host_count: The number of hosts that train together.
        env: Environment variables to set for the command.
        command: `prepare`, `train` or `eval`.
        target_workdir: The command's `--workdir`, if that differs from `workdir`.
        data_overrides: The data settings whose paths differ inside the job, by dotted name.
    """

    launch_id: str
    backend: str
    workdir: str
    config: str
    flags: list[str]
    snapshot: SnapshotSpec = dataclasses.field(default_factory=SnapshotSpec)
    host_count: int = 1
    env: dict[str, str] = dataclasses.field(default_factory=dict)
    command: str = "train"
    target_workdir: str = ""
    data_overrides: dict[str, str] = dataclasses.field(default_factory=dict)

    @property
    def name(self) -> str:
        """The job's name in the scheduler, which is the same for every launch of `workdir`.

        It is a valid DNS label, even with a pod's index appended.
        """
        directory_name = self.workdir.rpartition("/")[2].lower()
        slug = re.sub("[^a-z0-9]+", "-", directory_name)[:32].strip("-")
        return "-".join(filter(None, ["cb", slug, hash_json(self.workdir)[:10]]))

    def to_json(self) -> str:
        """Returns the job as one line of JSON, with no `$` for Kubernetes or Vertex to expand."""
        content = {_JSON_KEYS.get(name, name): value for name, value in vars(self).items()}
        return json.dumps(content).replace("$", r"\u0024")

    @classmethod
    def from_json(cls, text: str) -> Self:
        """Parses the output of `to_json`."""
        field_names = {key: name for name, key in _JSON_KEYS.items()}
        return cls(**{field_names.get(key, key): value for key, value in json.loads(text).items()})
