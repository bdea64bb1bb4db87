"""The actions of `kvseq cache`, with their JSON reports as dictionaries."""

from __future__ import annotations

from pykvseq import _native
from pykvseq._native import PathLike, Report, ffi, lib


class Store:
    """A cache's folder. A Store holds no file open, and caches in any process may use the folder meanwhile.

    An entry is named either by `entry`, its id from `list`, or by `model=` and `prompt=`. Methods that take a
    model and a prompt also take the command's other flags as keywords, such as `level="lossless"`,
    `namespace="team"` or `lora=["a.gguf"]`.

    Args:
        directory: The cache's folder. Default: KVSEQ_DIR, or else the platform's cache folder.
        max_size: The store's size cap, as for `attach`.
    """

    def __init__(self, directory: PathLike | None = None, max_size: int | str | None = None) -> None:
        self._settings = {"directory": directory, "max_size": max_size}

    def stats(self) -> Report:
        """Return the store's size, its hits and misses, and what sharing and compression have saved."""
        return self._manage("stats")

    def log(self) -> Report:
        """Return the records of recent "requests", oldest first: where their tokens came from, and why any missed."""
        return self._manage("log")

    def list(self, model: PathLike | None = None) -> Report:
        """Return the stored prompts and conversations.

        Showing an entry's text needs its model's vocabulary. Pass `model` if that file has moved.
        """
        return self._manage("list", model=model)

    def why(self, model: PathLike, prompt: str, **flags: object) -> Report:
        """Return how much of a prompt is stored, and why the remainder would not be restored."""
        return self._manage("why", None, prompt, model=model, **flags)

    def verify(self) -> Report:
        """Check every file, and remove or rebuild what is damaged."""
        return self._manage("verify")

    def compact(self, model: PathLike | None = None, **flags: object) -> Report:
        """Compress all that is stored raw, after calibrating each model that has enough of it and no profile.

        That can take minutes. Pass `model` if its file has moved.
        """
        options = _native.options(**self._settings, model=model, **flags)
        return _native.call_for_report(lib.kvseq_compact, options, ffi.NULL, ffi.NULL)

    def pin(self, entry: str | None = None, *, prompt: str | None = None, **flags: object) -> Report:
        """Protect an entry from eviction."""
        return self._manage("pin", entry, prompt, **flags)

    def unpin(self, entry: str | None = None, *, prompt: str | None = None, **flags: object) -> Report:
        """Allow a pinned entry to be evicted again."""
        return self._manage("unpin", entry, prompt, **flags)

    def remove(self, entry: str | None = None, *, prompt: str | None = None, **flags: object) -> Report:
        """Remove an entry and everything that continues it. Tokens that other entries share are kept."""
        return self._manage("remove", entry, prompt, **flags)

    def purge(self) -> Report:
        """Remove every entry and conversation, and the log. Calibration profiles are kept."""
        return self._manage("purge")

    def push(self, shared: PathLike, entry: str | None = None, *, prompt: str | None = None, **flags: object) -> Report:
        """Publish an entry to a shared store, which is a folder or an fsspec URL.

        Whoever can read the shared store can then read the prompt. An entry that needs a profile which was fitted on
        your prompts is refused, unless you pass `publish_profile=True`.
        """
        return self._manage("push", entry, prompt, shared=shared, **flags)

    def pull(self, shared: PathLike, model: PathLike, prompt: str | None = None, **flags: object) -> Report:
        """Copy as much of a prompt as a shared store has into this store."""
        return self._manage("pull", None, prompt, shared=shared, model=model, **flags)

    def _manage(self, action: str, entry: str | None = None, prompt: str | None = None, /, **flags: object) -> Report:
        _native.bind_pinned_llama()  # to tokenize a prompt
        options = _native.options(**self._settings, **flags)
        c_entry = ffi.NULL if entry is None else _native.c_string(entry)
        if prompt is None:
            return _native.call_for_report(lib.kvseq_manage, options, action.encode(), c_entry, ffi.NULL, 0)
        text = prompt.encode(errors="surrogatepass")  # A lone surrogate in a prompt must not raise a UnicodeError.
        return _native.call_for_report(lib.kvseq_manage, options, action.encode(), c_entry, text, len(text))
