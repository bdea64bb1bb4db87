"""Looks into a cache folder."""

import contextlib
import shutil
import sqlite3
from pathlib import Path

import pykvseq


def stats():
    """Return the statistics of the current test's cache."""
    return pykvseq.Store().stats()


def stored_tokens():
    return stats()["tokens"]


def coded_bytes():
    """Return what the stored KV takes once it is shared and coded, without the index."""
    now = stats()
    return now["raw_bytes"] - now["bytes_saved_by_sharing"] - now["bytes_saved_by_coding"]


def record_files(store):
    """Return the records' paths, from the smallest file to the largest."""
    return sorted(store.glob("store/**/*.rec"), key=lambda path: path.stat().st_size)


def record_bytes(store):
    return sum(path.stat().st_size for path in record_files(store))


def all_files(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def folder_size(folder):
    return sum(path.stat().st_size for path in all_files(folder))


def contents(store):
    """Return the bytes of each record, pin and profile, by path."""
    return {path: path.read_bytes() for path in store.rglob("*") if path.suffix in (".rec", ".pin", ".gguf")}


def index_file(store):
    return store / "store" / "2" / "kvseq.index"


def open_index(store):
    """Return a context that holds a connection to the index."""
    return contextlib.closing(sqlite3.connect(index_file(store)))


def change_marker(store):
    """Return the file that exists during a change, and after one that was cut off."""
    return store / "store" / "2" / "kvseq.changing"


def install_profile(profile, store):
    """Copy a profile into a cache folder, and return the copy's path."""
    (store / "profiles").mkdir(parents=True, exist_ok=True)
    return Path(shutil.copy(profile, store / "profiles"))
