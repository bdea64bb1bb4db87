"""`make demo`: start a long chat behind `kvseq serve`, and go on with it after a restart: from raw KV, then compressed.

    python bench/demo.py LLAMA_SERVER MODEL CACHE_FOLDER

It needs only the standard library, and the `kvseq` command beside the interpreter.
"""

from __future__ import annotations

import contextlib
import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

KVSEQ = Path(sys.executable).with_name("kvseq")
N_DOCUMENT_CHARACTERS = 9000  # about 2,000 tokens
N_ANSWER_TOKENS = 24
POLL_SECONDS = 0.1

Chat = list[dict[str, str]]


class FirstToken(NamedTuple):
    """The seconds that it took."""

    evaluating: float
    all_else: float

    def __str__(self) -> str:
        return f"{self.evaluating:8.2f} s {self.all_else:8.2f} s"


@contextlib.contextmanager
def serving(program: str, model: str, cache: Path) -> Iterator[str]:
    """Yield the server's URL."""
    command = [str(KVSEQ), "serve", "--llama-server", program, "-m", model, "-c", "4096"]
    command += ["--host", "127.0.0.1", "--port", "0", "--dir", str(cache)]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stderr=log) as process:
        try:
            while not (url := re.search(r"kvseq: listening on (\S+)\n", Path(log.name).read_text(errors="replace"))):
                if process.poll() is not None:
                    sys.exit(Path(log.name).read_text(errors="replace"))
                time.sleep(POLL_SECONDS)
            if reason := re.search(r"kvseq: not caching.*", Path(log.name).read_text(errors="replace")):
                sys.exit(reason[0])
            yield url[1]
        finally:
            process.terminate()


def ask(url: str, chat: Chat) -> tuple[str, FirstToken]:
    body = json.dumps({"messages": chat, "max_tokens": N_ANSWER_TOKENS, "temperature": 0}).encode()
    request = urllib.request.Request(f"{url}/v1/chat/completions", body, {"Content-Type": "application/json"})
    began = time.perf_counter()
    reply = json.load(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request))
    seconds = time.perf_counter() - began - reply["timings"]["predicted_ms"] / 1e3
    n_evaluated = reply["timings"]["prompt_n"]
    evaluating = reply["timings"]["prompt_ms"] / 1e3
    all_else = seconds - evaluating
    print(f"  {n_evaluated:,} of {reply['usage']['prompt_tokens']:,} tokens evaluated, in {evaluating:.2f} s")
    print(f"  {all_else:.2f} s for all else before the first token, the cache included")
    return reply["choices"][0]["message"]["content"], FirstToken(evaluating, all_else)


def cache_report(action: str, cache: Path) -> Any:
    command = [str(KVSEQ), "cache", action, "--json", "--dir", str(cache)]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def ask_after_a_restart(program: str, model: str, cache: Path, chat: Chat) -> FirstToken:
    with serving(program, model, cache) as url:
        answer, first_token = ask(url, chat)
    print(f"  {answer.strip()!r}")
    return first_token


def demonstrate(program: str, model: str, folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    cache = folder / "raw"
    document = (topics["execmodel"] + topics["types"])[:N_DOCUMENT_CHARACTERS]
    chat = [
        {"role": "system", "content": "You are a careful assistant. The meeting is in room 7391."},
        {"role": "user", "content": f"{document}\n\nWhat is this text about?"},
    ]
    print(f"\nStarting a chat about a long text, with {Path(model).name}", flush=True)
    with serving(program, model, cache) as url:
        answer, prefilled = ask(url, chat)

    print("The server has exited. Starting it again, to ask for the room from the chat's first line", flush=True)
    chat += [{"role": "assistant", "content": answer}, {"role": "user", "content": "Which room is the meeting in?"}]
    chat.append({"role": "assistant", "content": "The meeting is in room"})  # A model this small needs the start.
    # The question is stored in turn. Each try gets the cache as it is now, so that both have the same to evaluate.
    cold_cache = shutil.copytree(cache, folder / "compressed")
    from_raw = ask_after_a_restart(program, model, cache, chat)

    print("Asking the same of a copy of the cache that was compressed, as happens once it has gone cold", flush=True)
    sizes = cache_report("compact", cold_cache)
    from_compressed = ask_after_a_restart(program, model, cold_cache, chat)

    raw_mb, compressed_mb = sizes["bytes_before"] / 1e6, sizes["bytes"] / 1e6
    print(f"""
             evaluating   all else    on disk   fidelity
prefilled    {prefilled}
raw          {from_raw}   {raw_mb:5.1f} MB   exact
compressed   {from_compressed}   {compressed_mb:5.1f} MB   aims at llama.cpp's q5_0 cache; `kvseq measure` checks it

Once it holds about 14,000 tokens, an idle cache calibrates itself, and compresses about four times further.
To use it:  {KVSEQ} serve --llama-server {program} -m {model}""")


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    demonstrate(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
