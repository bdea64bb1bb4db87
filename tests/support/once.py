"""Makes each expensive thing once for a whole run, however many pytest-xdist workers ask for it."""

import json
import shutil

from filelock import FileLock


class Once:
    def __init__(self, root):
        """`root` is a folder that all the workers of this run share."""
        self._root = root
        root.mkdir(exist_ok=True)

    def __call__(self, name, make):
        """Return what `make(folder)` returns, as JSON keeps it. Paths come back as strings.

        The first worker to ask for `name` calls `make` with an empty folder, and the others wait for it.
        """
        folder = self._root / name
        result = self._root / f"{name}.json"
        with FileLock(self._root / f"{name}.lock"):
            if not result.exists():
                shutil.rmtree(folder, ignore_errors=True)  # what a failed attempt left
                folder.mkdir()
                result.write_text(json.dumps(make(folder), default=str))
        return json.loads(result.read_text())
