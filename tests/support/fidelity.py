"""Measures how far a restored state moves a model's predictions, without any of kvseq's own code."""

import llama_cpp
import numpy as np


def log_probabilities(llm, tail):
    """Evaluate `tail` after what a `logits_all` Llama holds, and return a row of log probabilities for each token."""
    llm.eval(tail)
    return llama_cpp.Llama.logits_to_logprobs(llm.scores[llm.n_tokens - len(tail) : llm.n_tokens])


def kl(reference, other):
    """Return the mean KL divergence between the rows of two results of `log_probabilities`."""
    return float((np.exp(reference) * (reference - other)).sum(axis=1).mean())
