"""The command line of `kvseq serve`: its own flags, and what it must know of those that it passes on."""

from __future__ import annotations

import argparse
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pykvseq import _native
from pykvseq._errors import ArgumentError

MAX_BODY_BYTES = 100 * 2**20

_DESCRIPTION = f"""\
Run the llama-server that you have, unpatched, with the cache in front of it. Clients change nothing.

Every flag that is not listed below is passed on to llama-server, -m among them: see `llama-server --help`.
A request's body may have up to {MAX_BODY_BYTES // 2**20} MiB."""

# llama-server's flags that the proxy carries out in its place, with their variables.
_TAKEN_OVER = {
    "--host": "LLAMA_ARG_HOST",
    "--port": "LLAMA_ARG_PORT",
    "--ssl-key-file": "LLAMA_ARG_SSL_KEY_FILE",
    "--ssl-cert-file": "LLAMA_ARG_SSL_CERT_FILE",
    "--slot-save-path": "LLAMA_ARG_SLOT_SAVE_PATH",
    "--cache-ram": "LLAMA_ARG_CACHE_RAM",
    "--cache-reuse": "LLAMA_ARG_CACHE_REUSE",
}

# The flags that are options of kvseq.h too, with their variables.
_ROPE_FLAGS = {
    "--rope-scaling": "LLAMA_ARG_ROPE_SCALING_TYPE",
    "--rope-scale": "LLAMA_ARG_ROPE_SCALE",
    "--rope-freq-base": "LLAMA_ARG_ROPE_FREQ_BASE",
    "--rope-freq-scale": "LLAMA_ARG_ROPE_FREQ_SCALE",
    "--yarn-orig-ctx": "LLAMA_ARG_YARN_ORIG_CTX",
    "--yarn-ext-factor": "LLAMA_ARG_YARN_EXT_FACTOR",
    "--yarn-attn-factor": "LLAMA_ARG_YARN_ATTN_FACTOR",
    "--yarn-beta-slow": "LLAMA_ARG_YARN_BETA_SLOW",
    "--yarn-beta-fast": "LLAMA_ARG_YARN_BETA_FAST",
}
_PROJECTOR_FLAGS = {
    "--image-min-tokens": "LLAMA_ARG_IMAGE_MIN_TOKENS",
    "--image-max-tokens": "LLAMA_ARG_IMAGE_MAX_TOKENS",
}
# The other flags that change the KV. Builds differ in how these are split into words, and how lists are written.
_MODEL_FLAGS = ("--override-kv", "--control-vector", "--control-vector-scaled", "--control-vector-layer-range")


@dataclass(frozen=True)
class ServerFlags:
    """The words that go to llama-server. As there, a flag outranks its variable, and a later flag an earlier one."""

    words: list[str]

    def values(self, *names: str) -> list[str]:
        return [value for name, value in zip(self.words, self.words[1:], strict=False) if name in names]

    def value(self, *names: str, variable: str = "") -> str | None:
        values = self.values(*names)
        return values[-1] if values else os.environ.get(variable)

    def number(self, *names: str, variable: str = "", default: float) -> float:
        """Return a flag's value, or `default` if it has none that parses. llama-server reports a bad one."""
        try:
            return float(self.value(*names, variable=variable) or default)
        except ValueError:
            return default

    def switch(self, name: str, variable: str, *, default: bool = False) -> bool:
        """Return whether a flag such as --slots is on, which --no-slots undoes."""
        given = [word == name for word in self.words if word in (name, name.replace("--", "--no-", 1))]
        if given:
            return given[-1]
        if variable.replace("LLAMA_ARG_", "LLAMA_ARG_NO_") in os.environ:
            return False
        if variable in os.environ:
            return os.environ[variable] in ("1", "true", "on", "enabled")
        return default

    def model_options(self) -> dict[str, object]:
        """Return the options of kvseq.h for all flags that change the KV, but for the model and its LoRAs."""
        options: dict[str, object] = {
            name.removeprefix("--"): self.value(name, variable=variable) for name, variable in _ROPE_FLAGS.items()
        }
        if options["rope-scale"] and options["rope-freq-scale"]:
            # They set the same number, so their order counts.
            options["override"] = " ".join(word for word in self.words if word in ("--rope-scale", "--rope-freq-scale"))
        lists: dict[str, list[str]] = {}
        for index, name in enumerate(self.words):
            if name in _MODEL_FLAGS:
                option, values = _model_option(name, self.words[index + 1 : index + 3])
                lists.setdefault(option, []).extend(values)
        return options | lists

    def projector(self, model: Path) -> Path | None:
        """Return the file of the projector that the server has loaded, if that can be known."""
        if given := self.value("-mm", "--mmproj", variable="LLAMA_ARG_MMPROJ"):
            return Path(given)
        if self.value("-mmu", "--mmproj-url", variable="LLAMA_ARG_MMPROJ_URL"):
            return None
        downloaded = list(model.parent.glob("*mmproj*.gguf"))  # by -hf
        return downloaded[0] if len(downloaded) == 1 else None

    def projector_settings(self) -> list[str | None]:
        return [self.value(name, variable=variable) for name, variable in _PROJECTOR_FLAGS.items()]

    def has_api_keys(self) -> bool:
        keys = [*self.values("--api-key", "--api-key-file"), os.environ.get("LLAMA_API_KEY")]
        return any(keys) or "LLAMA_ARG_API_KEY_FILE" in os.environ


def _model_option(flag: str, following: list[str]) -> tuple[str, list[str]]:
    """Return the option, and its values, for one of _MODEL_FLAGS and the two words that follow it."""
    first, second = [*following, "", ""][:2]
    if flag == "--control-vector-layer-range":
        return "control-vector-layers", [f"{first}:{second}"]
    if flag == "--override-kv":
        return "override-kv", re.split(r",(?=[\w.]+=(?:int|float|bool|str):)", first)
    if Path(first).exists():  # Older builds take one file, with its scale as a second word.
        return flag.removeprefix("--"), [f"{first}:{second}" if flag.endswith("-scaled") else first]
    return flag.removeprefix("--"), first.split(",")


@dataclass(frozen=True)
class Flags:
    llama_server: str
    hosts: list[str]
    port: int
    reuses_port: bool
    ssl_files: tuple[str, str] | None  # the certificate and its key
    slot_save_path: Path | None
    cache_ram: str | None
    cache_reuse: int
    reuse_edits: bool
    store: dict[str, Any]  # options of kvseq.h
    namespace: str
    server: ServerFlags

    @property
    def api_prefix(self) -> str:
        return self.server.value("--api-prefix", variable="LLAMA_ARG_API_PREFIX") or ""


def child_environment() -> dict[str, str]:
    """Return this process's environment, without what would make llama-server reachable by other routes."""
    left_out = {*_TAKEN_OVER.values(), "AIP_MODE"}
    return {name: value for name, value in os.environ.items() if name not in left_out}


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 to 65535")
    return int(text)


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "kvseq serve",
        usage="kvseq serve [--llama-server PATH] -m MODEL [flags] [llama-server's flags]",
        description=_DESCRIPTION,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        add_help=False,  # argparse would take -hf for -h.
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--llama-server", metavar="PATH", default="llama-server", help="the program (default: the one on PATH)")
    add("--host", help="the address to listen on, or a socket's path that ends in .sock (default: 127.0.0.1)")
    add("--port", type=_port, help="the port to listen on (default: 8080)")
    add("--dir", help="the cache's folder (default: $KVSEQ_DIR, or else one in your system's cache folder)")
    add("--max-size", metavar="SIZE", help="the cache's size limit, such as 20G (default: $KVSEQ_MAX_SIZE)")
    add(
        "--hot-size", metavar="SIZE", help="how much new KV stays uncompressed; 0 for none (default: a quarter of that)"
    )
    add("--auto-calibrate", metavar="on|off|all", help="whether to calibrate on stored prompts when idle (default: on)")
    add("--level", help="how much to compress: lossless, high (default), compact or replay")
    add("--namespace", metavar="NAME", default="", help="keep these entries apart from those of other namespaces")
    add("--deltas", action="store_true", help="store a near-duplicate prompt as its difference from another")
    add("--reuse-edits", action="store_true", help="accept approximate KV, unless a request's reuse_edits says not to")
    add("--shared", metavar="URL", help="also restore from this shared store: a folder or a URL")
    add("--shared-timeout", metavar="SECONDS", help="how long to wait for the shared store (default: 10)")
    for name in ("--ssl-key-file", "--ssl-cert-file", "--slot-save-path", "--cache-ram"):
        add(name, help=argparse.SUPPRESS)
    add("--cache-reuse", type=int, help=argparse.SUPPRESS)

    from_variables = {flag[2:].replace("-", "_"): os.environ.get(name) for flag, name in _TAKEN_OVER.items()}
    parser.set_defaults(**from_variables)
    return parser


def _usual_spelling(word: str) -> str:
    """llama.cpp takes underscores for a flag's hyphens."""
    if word == "-cram":
        return "--cache-ram"
    return word.replace("_", "-") if re.fullmatch(r"--\w[\w-]*", word) else word


def parse(words: list[str]) -> Flags:
    """Return the flags, or exit with the help or a usage error."""
    parser = _make_parser()
    if "-h" in words or "--help" in words:
        parser.print_help()
        parser.exit()
    own, others = parser.parse_known_args([_usual_spelling(word) for word in words])
    server = ServerFlags(others)

    names = ("max_size", "hot_size", "auto_calibrate", "level", "deltas", "shared", "shared_timeout")
    store = {name: getattr(own, name) for name in names}
    store["directory"] = own.dir
    try:
        _native.options(**store)
    except ArgumentError as error:
        parser.error(str(error))
    if own.slot_save_path and not Path(own.slot_save_path).is_dir():
        parser.error(f"--slot-save-path: {own.slot_save_path} is not a folder")
    if bool(own.ssl_cert_file) != bool(own.ssl_key_file):
        parser.error("give both --ssl-cert-file and --ssl-key-file")

    return Flags(
        llama_server=own.llama_server,
        hosts=(own.host or "127.0.0.1").split(","),
        port=8080 if own.port is None else own.port,
        reuses_port=server.switch("--reuse-port", "LLAMA_ARG_REUSE_PORT"),
        ssl_files=(own.ssl_cert_file, own.ssl_key_file) if own.ssl_cert_file else None,
        slot_save_path=Path(own.slot_save_path).absolute() if own.slot_save_path else None,
        cache_ram=own.cache_ram,
        cache_reuse=max(own.cache_reuse or 0, 0),
        reuse_edits=own.reuse_edits,
        store=store,
        namespace=own.namespace,
        server=server,
    )
