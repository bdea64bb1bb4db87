"""Each request through `kvseq serve` ends in one record and one line, and /metrics agrees with `cache stats`."""

import re

import pytest
from llama_server import proxying
from support.server import message, post
from support.stock import ask, rows, said
from support.store import stats

COUNTERS = "requests", "hits", "misses", "prompt_tokens", "tokens_from_memory", "tokens_restored", "tokens_evaluated"
LINE = re.compile(r"kvseq: (\d+) tokens: (\d+) from memory, (\d+) from disk, (\d+) evaluated(.*)")


def test_the_log_the_metrics_and_the_statistics_agree_with_the_replies(program, tiny):
    sums = dict.fromkeys([*COUNTERS, "prefill_seconds_saved"], 0)
    lines = []

    def add_up(server):
        for name in sums:
            sums[name] += server.metric(f"kvseq_{name}_total")
        lines.extend(found for line in said(server) if (found := LINE.match(line)))

    chat = [message("user", rows(200, 230))]
    with proxying(program, tiny(), "-t", 1, "-np", 1) as server:
        replies = [ask(server, prompt) for prompt in (rows(0, 30), rows(0, 31), rows(0, 10) + rows(50, 70))]
        replies += [server.chat(chat), ask(server, rows(0, 30), cache_prompt=False)]
        assert server.http.post("/completion", json={"prompt": rows(0, 900)}).status_code == 400
        add_up(server)
    with proxying(program, tiny(), "-t", 1, "-np", 2) as server:
        replies.append(server.chat(chat))
        several = post(server, "/completion", {"prompt": [rows(0, 31), "Hi"], "n_predict": 1, "temperature": 0})
        replies.append({name: sum(each["timings"][name] for each in several) for name in ("cache_n", "prompt_n")})
        add_up(server)

    counts = [tuple(map(int, line.groups()[:4])) for line in lines]
    assert [(memory + disk, evaluated) for _, memory, disk, evaluated in counts] == [
        (reply["cache_n"], reply["prompt_n"]) for reply in replies
    ]
    assert [disk > 0 for _, _, disk, _ in counts] == [False] * 5 + [True] * 2
    assert "nothing is stored" in lines[0][5]
    assert lines[1][5] == ""
    assert f"differs from the stored prompts, after {replies[2]['cache_n']} tokens" in lines[2][5]
    assert "does not use the disk cache" in lines[4][5]
    assert sums["requests"] == len(replies)
    assert {name: stats()[name] for name in sums} == pytest.approx(sums)
