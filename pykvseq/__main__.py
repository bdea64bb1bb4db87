"""Publish prompts to a shared store at any fsspec URL, or copy them from one.

    python -m pykvseq push s3://bucket/kv -m model.gguf -f prompt.txt
    python -m pykvseq pull s3://bucket/kv -m model.gguf -f prompt.txt

It prints one JSON object. Whoever can read a shared store can read its prompts, and whoever can write to it is trusted.
"""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path

import pykvseq

# Those that make up a model's identity, spelled as for `kvseq`.
_FLAGS = {
    ("--level",): "the worst level to accept (default: high)",
    ("--namespace",): "the prompt's namespace",
    ("--shared-timeout",): "seconds to wait in all (default: 3600)",
    ("-c", "--ctx-size"): "context size, which picks a LongRoPE model's factors (default: the prompt's)",
    ("-ctk", "--cache-type-k"): "K cache type (default: f16)",
    ("-ctv", "--cache-type-v"): "V cache type (default: f16)",
    ("--rope-freq-base",): "RoPE base frequency (default: the model's)",
    ("--rope-freq-scale",): "RoPE frequency scale (default: the model's)",
}
_REPEATED = ("--lora", "--lora-scaled", "--control-vector", "--control-vector-scaled")


def main() -> None:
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
    for names, meaning in _FLAGS.items():
        parser.add_argument(*names, metavar="VALUE", help=meaning)
    for name in _REPEATED:
        parser.add_argument(
            name, action="append", metavar="FILE:SCALE" if "scaled" in name else "FILE", help="an adapter"
        )
    parser.add_argument("--override-kv", action="append", metavar="KEY=TYPE:VALUE", help="a metadata override")
    flags = vars(parser.parse_intermixed_args())
    if file := flags.pop("binary_file"):
        try:
            flags["prompt"] = file.read_bytes().decode()
        except (OSError, UnicodeError) as error:
            sys.exit(f"pykvseq: cannot read {file}: {error}")
    action, url, entry = flags.pop("action"), flags.pop("url"), flags.pop("id")
    by_prompt = flags["prompt"] is not None or flags["text"] is not None
    if by_prompt == (entry is not None) or (by_prompt and not flags["model"]) or (action == "pull" and entry):
        parser.error("give -m with -p, -f or -bf" + (", or else an id" if action == "push" else ""))

    store = pykvseq.Store(flags.pop("dir"), flags.pop("max_size"))
    try:
        print(json.dumps(store.push(url, entry, **flags) if action == "push" else store.pull(url, **flags)))
    except pykvseq.KvseqError as error:
        sys.exit(f"pykvseq: {error}")


if __name__ == "__main__":
    main()
