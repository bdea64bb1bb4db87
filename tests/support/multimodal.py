"""Random models with a token for each byte, a chat template, and a projector."""

import os
from pathlib import Path

import llama_cpp
import media
import tiny_models
from llama_cpp import llama_chat_format

from support.paths import BUILD

TEMPLATE = """{% for message in messages %}{{ message.role }}: {% if message.content is string %}{{ message.content }}
{%- else %}{% for part in message.content %}{{ part.text }}{% endfor %}{% endif %}</s>{% endfor %}assistant: """

# An image of 64 by 64 pixels is 16 tokens with either projector. The first attends to itself in both directions.
_PROJECTORS = {
    "fixed": lambda path, seed: tiny_models.projector(path, side=4, seed=seed),
    "grid": media.grid_projector,
    "audio": media.audio_projector,
}
# Plain, sliding window, hybrid, recurrent, M-RoPE, and hybrid with M-RoPE.
FAMILIES = ["llama", "gemma3", "lfm2", "mamba", "qwen2vl", "qwen35"]


def model_and_projector(folder, family="llama", kind=None, seed=3):
    """Write the two files, unless they are there. By default, the projector is the kind that suits the family."""
    kind = kind or ("grid" if family.startswith("qwen") else "fixed")
    model = folder / f"{family}.gguf"
    if not model.exists():
        tiny_models.tiny(model, family, template=TEMPLATE)
    return model, _PROJECTORS[kind](folder / f"{kind}-{seed}.gguf", seed)


def chat_handler(projector, name="MTMDChatHandler"):
    """Return one of llama-cpp-python's handlers."""
    # A quick build of that package has no libmtmd. The server's binds to the libllama that is loaded already.
    if not list(Path(llama_cpp.__file__).parent.glob("lib/libmtmd*")):
        os.environ.setdefault("MTMD_CPP_LIB", str(BUILD / "server" / "bin"))
    return getattr(llama_chat_format, name)(str(projector), verbose=False)
