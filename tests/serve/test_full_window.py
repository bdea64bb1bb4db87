"""With --swa-full, llama-server reuses the cells that a window has passed, and then rewinds as if it still had them."""

import statistics
from concurrent.futures import ThreadPoolExecutor

import pytest
from llama_server import proxying, wait_until
from support.command import LOSSLESS
from support.stock import ROUNDING, ask, gap, prefill

FLAGS = "-np", 2, "-kvu", "-c", 2048, "-ub", 128, "-fa", "off", "--swa-full", "--context-shift", "--keep", 24


def tokens(first, count):
    return list(range(first, first + count))


# Each of these leaves slot 0 with some cells overwritten, and returns its tokens.


def shift_the_context(server):
    ask(server, tokens(1000, 2047), n_predict=12, id_slot=0)
    return tokens(1000, 24)


def grow_over_an_idle_slot(server):
    ask(server, tokens(4000, 300), id_slot=1)
    ask(server, tokens(1000, 200), id_slot=0)
    ask(server, tokens(6000, 450), id_slot=1)
    return tokens(1000, 200)


def grow_over_a_running_slot(server):
    with ThreadPoolExecutor() as pool:
        first = pool.submit(ask, server, tokens(4000, 300), n_predict=100, id_slot=1)
        wait_until(lambda: first.done() or server.metric("requests_processing") == 1)
        running = pool.submit(ask, server, tokens(1000, 200), n_predict=300, id_slot=0)
        first.result()
        ask(server, tokens(6000, 450), id_slot=1)
        running.result()
    return tokens(1000, 200) + server.tokenize(" jam") * 300


@pytest.mark.parametrize("overwrite", [shift_the_context, grow_over_an_idle_slot, grow_over_a_running_slot])
def test_a_rewind_neither_uses_nor_stores_an_overwritten_window(program, tiny, overwrite):
    with proxying(program, tiny("gemma3"), *FLAGS, *LOSSLESS) as server:
        sequence = overwrite(server)
        # The steps are shorter than the window, so one of them ends just after the last cell that was overwritten.
        rewinds = [sequence[:n_kept] + tokens(9000, 10) for n_kept in range(len(sequence), 0, -12)]
        found = [ask(server, prompt, id_slot=0) for prompt in rewinds]
    continuations = [prompt + tokens(9100, 2) for prompt in rewinds]
    with proxying(program, tiny("gemma3"), *FLAGS, *LOSSLESS) as server:
        restored = [ask(server, prompt) for prompt in continuations]
    expected = prefill(program, tiny("gemma3"), rewinds + continuations, *FLAGS)
    assert max(map(gap, expected, found + restored)) <= ROUNDING
    # After a restore that the machine has slowed, the cache may choose to prefill the next prompt.
    assert statistics.median(reply["prompt_n"] for reply in restored) == 2
