"""Small files that are stored with a run, such as a tokenizer or the class names."""

import json
from collections.abc import Callable

from crossbeam.errors import Error
from crossbeam.storage.checksummed_files import JsonValue


class Assets(dict[str, bytes]):
    """A run's assets in memory, by file name. They are saved at each start, by `AssetStore`."""

    def read_json(self, name: str) -> JsonValue:
        """Returns the decoded content of the asset `name`, or None if there is no such asset."""
        try:
            return json.loads(self.get(name, b"null"))
        except ValueError:
            raise Error(f"the run's assets/{name} is corrupt: it is not valid JSON") from None

    def write_json(self, name: str, value: object) -> None:
        """Sets the asset `name` to the JSON encoding of `value`."""
        self[name] = json.dumps(value).encode()

    def get_or_create(self, name: str, create: Callable[[], object]) -> JsonValue:
        """Returns the JSON asset `name`, after storing `create()` in it if it doesn't exist.

        `create` thus runs once in a run's lifetime. The result is always decoded from JSON, so that
        it is the same at the first start and after a resume.
        """
        if name not in self:
            self.write_json(name, create())
        return self.read_json(name)
