"""Writes a cache that has raw chunks, and one that was compressed while its parent was raw.

Run `PYTHONPATH=../fixtures python -m golden.write_raw_tier golden/raw-tier` in tests/.
"""

import os
import sys
import tempfile
from pathlib import Path

import tiny_models
from golden.write import BODY, hide_model_folder
from support.command import kvseq, run
from support.store import stats

HOT_PROMPT = BODY[:60]
COLD_PROMPT = BODY[:30] + BODY[100:140]
NEW_PROMPT = BODY[200:230]


def write(store, scratch):
    os.environ["KVSEQ_DIR"] = str(store)
    model = tiny_models.tiny(scratch / "model.gguf", "llama")
    for prompt in (HOT_PROMPT, COLD_PROMPT, HOT_PROMPT):
        run(model, prompt)
    kvseq("warm", "-m", model, "-p", NEW_PROMPT, "--hot-size", stats()["hot_bytes"])
    hide_model_folder(store, scratch)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write(Path(sys.argv[1]).absolute(), Path(scratch))
