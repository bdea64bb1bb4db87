"""Read and write the objects of a shared store at an fsspec URL."""

from __future__ import annotations

import contextlib
import posixpath
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from pykvseq._errors import ArgumentError

_Result = TypeVar("_Result")


def _call_with_timeout(function: Callable[[], _Result], seconds: float) -> _Result:
    """Return `function()`, or raise TimeoutError after `seconds` and leave the call running.

    The call runs on a daemon thread. A ThreadPoolExecutor would make the interpreter wait for it at exit.
    """
    outcome: Future[_Result] = Future()

    def call() -> None:
        try:
            outcome.set_result(function())
        except Exception as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=call, daemon=True)
    thread.start()
    thread.join(seconds)
    if not outcome.done():
        raise TimeoutError("it did not answer in time")
    return outcome.result()


def _s3_error_code(error: OSError) -> str | None:
    """Return S3's code for an error that s3fs made from botocore's ClientError, or None for any other error."""
    response = getattr(error.__cause__, "response", None)
    if not isinstance(response, dict):
        return None
    code: str | None = response.get("Error", {}).get("Code")
    return code


class Remote:
    """A shared store at a URL. Objects are named relative to that URL, and several threads may move them at once.

    Raises:
        ArgumentError: The URL is not valid, or fsspec or its driver for the URL is not installed.
    """

    def __init__(self, url: str) -> None:
        driver_options = {}
        if url.startswith(("s3://", "s3a://")):
            # To read in parallel, s3fs would first ask for the object's size: a HEAD, and on a miss a LIST too.
            driver_options["max_concurrency"] = 1
        try:
            import fsspec

            filesystem, root = fsspec.url_to_fs(url, **driver_options)
        except ImportError as error:
            raise ArgumentError(f'a shared store at a URL needs the "shared" extra: {error}') from None
        except (ValueError, OSError) as error:
            raise ArgumentError(f"the shared store's URL cannot be used: {error}") from None
        self._filesystem: Any = filesystem
        self._root: str = root
        self._container_exists = False

    def get(self, name: str, seconds: float) -> bytes | None:
        """Return an object's bytes, or None if the store has no such object.

        Raises:
            FileNotFoundError: The store's bucket, or the parent of its folder, does not exist.
            TimeoutError: There was no answer within `seconds`.
        """
        path = posixpath.join(self._root, name)
        return _call_with_timeout(lambda: self._read(path), seconds)

    def put(self, name: str, content: bytes, seconds: float) -> None:
        """Create or replace an object.

        Raises:
            TimeoutError: There was no answer within `seconds`.
        """
        path = posixpath.join(self._root, name)
        _call_with_timeout(lambda: self._write(path, content), seconds)

    def _read(self, path: str) -> bytes | None:
        try:
            return bytes(self._filesystem.cat_file(path))
        except FileNotFoundError as error:
            # S3 answers NoSuchKey only if the bucket exists, which saves asking.
            if _s3_error_code(error) != "NoSuchKey":
                self._require_container()
            return None

    def _require_container(self) -> None:
        """Raise FileNotFoundError unless the store's bucket, or the parent of its folder, exists.

        Without this check, a mistyped URL would look like an empty store.
        """
        is_web_server = "://" in self._root  # A web server need not list its folders, so it cannot be checked.
        if self._container_exists or is_web_server:
            return

        if self._root.startswith("/"):
            kind = "folder"
            container = posixpath.dirname(self._root.rstrip("/"))
        else:
            kind = "bucket"
            container = self._root.split("/")[0]
        try:
            with contextlib.suppress(PermissionError):  # A reader's permissions may cover one prefix only.
                self._filesystem.info(container)
        except FileNotFoundError:
            raise FileNotFoundError(f"the {kind} {container} does not exist") from None
        self._container_exists = True

    def _write(self, path: str, content: bytes) -> None:
        try:
            self._filesystem.pipe_file(path, content)
        except FileNotFoundError:
            # Either this filesystem has real folders and one is missing, or the store itself does not exist.
            # kvseq makes folders inside a store, and never makes a bucket.
            if not self._filesystem.exists(self._root):
                raise
            self._filesystem.makedirs(posixpath.dirname(path), exist_ok=True)
            self._filesystem.pipe_file(path, content)
