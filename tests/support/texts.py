"""Prompts."""

import random
import string
from pydoc_data.topics import topics

# Python's reference manual, which every installation has.
PROSE = "\n".join(topics[name] for name in ("execmodel", "types", "specialnames", "compound"))

# A `small` model starts every prompt with BOS, and with the three bytes of the mark that stands for a space.
_OPENING_TOKENS = 4


def letters(n_tokens, seed=0):
    """Return a prompt of that many tokens for a `small` model. With one seed, shorter ones are prefixes of longer."""
    return "".join(random.Random(seed).choices(string.ascii_letters, k=n_tokens - _OPENING_TOKENS))
