"""Marks the words in which a request differs from a stored prompt."""

from __future__ import annotations

import difflib
import re

from pykvseq._native import Report

# Fewer pieces than this agree by chance.
_SHORTEST_AGREEMENT = 4
# By their spaces alone, any two texts have a ratio of up to a half.
_RATIO_OF_LIKE_TEXTS = 0.7


def mark(comparison: Report) -> Report:
    """Replace the "stored" and "prompt" of a comparison by lists of [text, whether it differs]."""
    texts = {side: comparison[side] for side in ("stored", "prompt") if comparison.get(side) is not None}
    if len(texts) < 2:
        return comparison | {side: [[text, False]] for side, text in texts.items()}

    stored, prompt = (re.findall(r"\w+|\W", text) for text in texts.values())
    stored_runs = []
    prompt_runs = []
    matcher = difflib.SequenceMatcher(None, stored, prompt, autojunk=False)
    steps = matcher.get_opcodes()
    for number, (kind, stored_begin, stored_end, prompt_begin, prompt_end) in enumerate(steps):
        n_pieces = min(stored_end - stored_begin, prompt_end - prompt_begin)
        is_first = number == 0
        is_last = number == len(steps) - 1
        if kind == "equal":
            differs = n_pieces < _SHORTEST_AGREEMENT and not is_first and not is_last
        else:
            # The texts are excerpts, so one goes on past the other's end, which may be within a word.
            differs = is_first or not is_last or n_pieces > 1
        stored_runs.append(["".join(stored[stored_begin:stored_end]), differs])
        prompt_runs.append(["".join(prompt[prompt_begin:prompt_end]), differs])

    is_same_text = texts["stored"].startswith(texts["prompt"]) or texts["prompt"].startswith(texts["stored"])
    return comparison | {
        "stored": stored_runs,
        "prompt": prompt_runs,
        "is_same_text": is_same_text,
        "agrees_later": matcher.ratio() > _RATIO_OF_LIKE_TEXTS,
    }
