"""What `kvseq cache` does, with its JSON reports as dictionaries."""

from __future__ import annotations

from typing import Any

from pykvseq import _native
from pykvseq._native import PathLike, ffi, lib

Report = dict[str, Any]


class Store:
    """A cache folder. It holds nothing open, and caches may be using the folder meanwhile.

    Methods that take a `model` and a `prompt` also take the command's other flags as keywords, such as
    `level="lossless"`, `namespace="team"` or `lora=["a.gguf"]`.
    """

    def __init__(self, directory: PathLike | None = None, max_size: int | str | None = None) -> None:
        self._settings = {"directory": directory, "max_size": max_size}

    def stats(self) -> Report:
        """Return sizes, hits, and what sharing and coding have saved."""
        return self._manage("stats")

    def list(self, model: PathLike | None = None) -> Report:
        """Return the stored prompts and conversations. `model` gives the text of entries whose model has moved."""
        return self._manage("list", model=model)

    def why(self, model: PathLike, prompt: str, **flags: object) -> Report:
        """Return how much of a prompt is stored, and what keeps the rest from being reused."""
        return self._manage("why", None, prompt, model=model, **flags)

    def verify(self) -> Report:
        """Check every file, and remove or rebuild what is damaged."""
        return self._manage("verify")

    def pin(self, entry: str | None = None, *, prompt: str | None = None, **flags: object) -> Report:
        """Keep an entry from eviction. Name it by its id, or by `model=` and `prompt=`."""
        return self._manage("pin", entry, prompt, **flags)

    def unpin(self, entry: str | None = None, *, prompt: str | None = None, **flags: object) -> Report:
        """Undo `pin`."""
        return self._manage("unpin", entry, prompt, **flags)

    def remove(self, entry: str | None = None, *, prompt: str | None = None, **flags: object) -> Report:
        """Remove an entry and all that continues it, but for the tokens that it shares with others."""
        return self._manage("remove", entry, prompt, **flags)

    def purge(self) -> Report:
        """Remove everything but the profiles."""
        return self._manage("purge")

    def push(self, shared: PathLike, entry: str | None = None, *, prompt: str | None = None, **flags: object) -> Report:
        """Publish an entry to a shared store: a folder or an fsspec URL. Whoever can read that can read the prompt."""
        return self._manage("push", entry, prompt, shared=shared, **flags)

    def pull(self, shared: PathLike, model: PathLike, prompt: str | None = None, **flags: object) -> Report:
        """Copy here whatever a shared store has of a prompt."""
        return self._manage("pull", None, prompt, shared=shared, model=model, **flags)

    def _manage(self, action: str, entry: str | None = None, prompt: str | None = None, /, **flags: object) -> Report:
        text = b"" if prompt is None else prompt.encode(errors="surrogatepass")
        return _native.report(
            lib.kvseq_manage,
            _native.options(**self._settings, **flags),
            action.encode(),
            ffi.NULL if entry is None else _native.c_string(entry),
            ffi.NULL if prompt is None else text,
            len(text),
        )
