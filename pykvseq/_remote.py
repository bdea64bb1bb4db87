"""A shared store at an fsspec URL, as a kvseq_transfer_fn."""

from __future__ import annotations

import contextlib
import posixpath
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from pykvseq._errors import ArgumentError


def _within(seconds: float, work: Callable[[], bytes | None]) -> bytes | None:
    """Run `work` on a thread that can be left behind: an executor's would hold up the interpreter's exit."""
    outcome: Future[bytes | None] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(seconds)
    if not outcome.done():
        raise TimeoutError("it did not answer in time")
    return outcome.result()


def _s3_error_code(error: OSError) -> str | None:
    response = getattr(error.__cause__, "response", None)  # of botocore's ClientError
    return response.get("Error", {}).get("Code") if isinstance(response, dict) else None


class Remote:
    def __init__(self, url: str) -> None:
        # To read in parallel, s3fs first asks for an object's size: a HEAD, and on a miss a LIST too.
        options = {"max_concurrency": 1} if url.startswith(("s3://", "s3a://")) else {}
        try:
            import fsspec

            self._files: Any
            self._files, self._root = fsspec.url_to_fs(url, **options)
        except ImportError as error:
            raise ArgumentError(f'a shared store at a URL needs the "shared" extra: {error}') from None
        except (ValueError, OSError) as error:
            raise ArgumentError(f"the shared store's URL cannot be used: {error}") from None
        self._is_known_to_exist = False

    def transfer(self, name: str, content: bytes | None, seconds: float) -> bytes | None:
        """Put `content` under that name or, if it is None, return what is there."""
        path = posixpath.join(self._root, name)
        return _within(seconds, lambda: self._get(path) if content is None else self._put(path, content))

    def _get(self, path: str) -> bytes | None:
        try:
            return bytes(self._files.cat_file(path))
        except FileNotFoundError as error:
            if _s3_error_code(error) != "NoSuchKey":  # which says that the bucket exists
                self._require_container()
            return None

    def _require_container(self) -> None:
        """Tell a store that is empty from one whose bucket, or whose folder's parent, does not exist."""
        if self._is_known_to_exist or "://" in self._root:  # a web server need not list its folders
            return
        is_folder = self._root.startswith("/")
        container = posixpath.dirname(self._root.rstrip("/")) if is_folder else self._root.split("/")[0]
        try:
            with contextlib.suppress(PermissionError):  # a reader may be confined to one prefix
                self._files.info(container)
        except FileNotFoundError:
            raise FileNotFoundError(f"the {'folder' if is_folder else 'bucket'} {container} does not exist") from None
        self._is_known_to_exist = True

    def _put(self, path: str, content: bytes) -> None:
        try:
            self._files.pipe_file(path, content)
        except FileNotFoundError:  # this kind has folders, or the bucket is missing, which is not ours to make
            if not self._files.exists(self._root):
                raise
            self._files.makedirs(posixpath.dirname(path), exist_ok=True)
            self._files.pipe_file(path, content)
