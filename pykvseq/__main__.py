"""Publish prompts to a shared store at any fsspec URL, or copy them from one.

    python -m pykvseq push s3://bucket/kv -m model.gguf -f prompt.txt
    python -m pykvseq pull s3://bucket/kv -m model.gguf -f prompt.txt

The command prints one JSON object.
Whoever can read a shared store can read its prompts, and whoever can write to it is trusted.
"""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import pykvseq


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m pykvseq", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("action", choices=("push", "pull"))
    parser.add_argument("url", help="the shared store: a URL or a folder")
    parser.add_argument("id", nargs="?", help="to push: an id from `kvseq cache list`, in place of a prompt")
    parser.add_argument("-m", "--model", metavar="GGUF", help="the model")

    source = parser.add_mutually_exclusive_group()
    source.add_argument("-p", "--prompt", metavar="TEXT", help="the prompt")
    source.add_argument("-f", "--file", dest="text", metavar="FILE", help="a file that holds it; - for standard input")
    source.add_argument("-bf", "--binary-file", type=Path, metavar="FILE", help="the same, with its bytes as they are")

    parser.add_argument("--dir", help="the local cache's folder (default: $KVSEQ_DIR)")
    parser.add_argument("--max-size", metavar="SIZE", help="its cap (default: $KVSEQ_MAX_SIZE)")
    parser.add_argument("--level", metavar="VALUE", help="the worst level to accept (default: high)")
    parser.add_argument("--namespace", metavar="VALUE", help="the prompt's namespace")
    parser.add_argument("--shared-timeout", metavar="VALUE", help="seconds to wait in all (default: 3600)")
    parser.add_argument(
        "--publish-profile", action="store_true", help="allow publishing a profile that was fitted on your prompts"
    )
    _add_identity_flags(parser)
    return parser


def _add_identity_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags that change a model's KV, and so select its entries. They are spelled as for `kvseq`."""
    parser.add_argument(
        "-c",
        "--ctx-size",
        metavar="VALUE",
        help="context size, which picks a LongRoPE model's factors (default: the prompt's)",
    )
    parser.add_argument("-ctk", "--cache-type-k", metavar="VALUE", help="K cache type (default: f16)")
    parser.add_argument("-ctv", "--cache-type-v", metavar="VALUE", help="V cache type (default: f16)")
    parser.add_argument("--rope-freq-base", metavar="VALUE", help="RoPE base frequency (default: the model's)")
    parser.add_argument("--rope-freq-scale", metavar="VALUE", help="RoPE frequency scale (default: the model's)")
    for adapter in ("--lora", "--control-vector"):
        parser.add_argument(adapter, action="append", metavar="FILE", help="an adapter")
        parser.add_argument(f"{adapter}-scaled", action="append", metavar="FILE:SCALE", help="an adapter")
    parser.add_argument("--override-kv", action="append", metavar="KEY=TYPE:VALUE", help="a metadata override")


def _read_binary_prompt(path: Path) -> str:
    try:
        return path.read_bytes().decode()
    except (OSError, UnicodeError) as error:
        sys.exit(f"pykvseq: cannot read {path}: {error}")


def _names_one_entry(action: str, entry: str | None, flags: dict[str, Any]) -> bool:
    """Return whether the command line names an entry in one way: by a model and a prompt or, to push, by an id."""
    has_prompt = flags["prompt"] is not None or flags["text"] is not None
    if has_prompt:
        return entry is None and bool(flags["model"])
    return entry is not None and action == "push"


def main() -> None:
    parser = _make_parser()
    # Whatever is not taken out of `flags` here goes to the Store as keywords.
    flags = vars(parser.parse_intermixed_args())
    action = flags.pop("action")
    url = flags.pop("url")
    entry = flags.pop("id")
    store = pykvseq.Store(flags.pop("dir"), flags.pop("max_size"))
    binary_file = flags.pop("binary_file")
    if binary_file:
        flags["prompt"] = _read_binary_prompt(binary_file)

    if not _names_one_entry(action, entry, flags):
        alternative = ", or else an id" if action == "push" else ""
        parser.error(f"give -m with -p, -f or -bf{alternative}")

    try:
        report = store.push(url, entry, **flags) if action == "push" else store.pull(url, **flags)
    except pykvseq.KvseqError as error:
        sys.exit(f"pykvseq: {error}")
    print(json.dumps(report))


if __name__ == "__main__":
    main()
