"""The private folder of llama-server's socket and slot files, and what cleans up after a proxy that is killed."""

from __future__ import annotations

import contextlib
import fcntl
import os
import secrets
import shutil
import subprocess
import tempfile
from pathlib import Path

_PREFIX = "kvseq-serve-"
_MAX_PARENT_BYTES = 64  # A socket's whole path must fit in 104.

# It reads the id of each process group that it is to guard, and acts when its input ends, however the proxy exits.
_WATCHDOG = """
while read -r line; do group=$line; done
[ -z "$group" ] || kill -KILL "-$group"
rm -rf "$1"
"""


class PrivateFolder:
    """A temporary folder that only this user can enter. As a context manager, it is removed when the block ends."""

    def __init__(self) -> None:
        parent = Path(tempfile.gettempdir())
        if len(bytes(parent)) > _MAX_PARENT_BYTES:
            parent = Path("/tmp")
        _remove_abandoned(parent)
        self.path = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
        self._lock = _lock(self.path, fcntl.LOCK_EX)
        self.socket = self.path / "server.sock"
        self.slots = self.path / "slots"
        self.slots.mkdir(mode=0o700)
        self._watchdog = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHDOG, "kvseq-watchdog", self.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env={"PATH": os.defpath},
            bufsize=0,
            start_new_session=True,  # A signal to the proxy's whole group must spare it.
        )

    def new_slot_file(self) -> Path:
        """Return a path for a slot file, which no client can guess."""
        return self.slots / secrets.token_hex(16)

    def guard(self, process_group: int | None) -> None:
        """Have that group killed if this process dies, in place of any earlier one."""
        assert self._watchdog.stdin
        with contextlib.suppress(BrokenPipeError):
            self._watchdog.stdin.write(f"{process_group or ''}\n".encode())

    def __enter__(self) -> PrivateFolder:
        return self

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        self._watchdog.communicate()
        os.close(self._lock)


def _lock(folder: Path, operation: int) -> int:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, operation)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def _remove_abandoned(parent: Path) -> None:
    """Remove the folders of proxies that were killed along with their watchdogs, as by a power cut."""
    for folder in parent.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError):
            # A folder without `slots` may be about to be locked.
            if folder.stat().st_uid == os.getuid() and (folder / "slots").is_dir():
                os.close(_lock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB))
                shutil.rmtree(folder)
