"""Each request of the command ends in a record, which `run`, `cache log` and `cache stats` show."""

import re
import signal

import tiny_models
from llama_server import wait_until
from support.command import LOSSLESS, USAGE_ERROR, kvseq, refusal, report, run, start
from support.store import stored_tokens
from support.texts import letters

COUNTS = "prompt_tokens", "tokens_from_memory", "tokens_restored", "tokens_evaluated", "reason"


def test_the_log_lists_what_each_request_reused(small):
    assert kvseq("cache", "log").stdout == "no requests are logged\n"
    secret = letters(300)
    kvseq("warm", "-m", small(), "-p", secret, *LOSSLESS)
    hit = kvseq("run", "-m", small(), "-p", secret, "-n", 1, *LOSSLESS)
    run(small(), letters(100) + "?" * 100, *LOSSLESS)
    assert "tokens" not in kvseq("run", "-m", small(), "-p", secret, "-n", 1, "--no-cache").stderr

    records = report("cache", "log")["requests"]
    assert [tuple(record[key] for key in COUNTS) for record in records] == [
        (300, 0, 0, 300, "empty"),
        (300, 0, 299, 1, "hit"),
        (200, 0, 100, 100, "differs"),
    ]
    assert f"kvseq: {records[1]['summary']}\n" in hit.stderr
    assert report("cache", "log", "-n", 2)["requests"] == records[1:]
    _heading, *lines = kvseq("cache", "log", "--count", 2).stdout.splitlines()
    assert [line.endswith(record["summary"]) for line, record in zip(lines, records[1:], strict=True)] == [True, True]
    assert "--count" in refusal("cache", "log", "-n", 0, status=USAGE_ERROR)

    shown = kvseq("cache", "stats").stdout
    assert re.search(r"token hit rate +49\.9%", shown)
    assert f"Uncalibrated, and so stored in more space: {records[0]['model']}\n" in shown


def test_stats_do_not_call_a_calibrated_model_uncalibrated(small, small_profile):
    run(small(), letters(100))
    assert "Uncalibrated" not in kvseq("cache", "stats").stdout


def test_each_turn_of_a_chat_is_a_request(tiny):
    done = kvseq("chat", "-m", tiny(), "-n", 1, "-c", 512, stdin=b"Hello\nAgain\n")
    reused = [int(count) for count in re.findall(r"(\d+) of \d+ tokens reused", done.stderr)]
    assert [record["tokens_from_memory"] for record in report("cache", "log")["requests"]] == reused
    assert reused[1] > 0


def test_a_kill_does_not_lose_a_prefill(tmp_path):
    # This model's reply never ends, so only a save during the request can store anything.
    model = tiny_models.tiny(tmp_path / "model.gguf", "llama", reply="Indeed.")
    flags = "-t", 1, "-c", 100_000, *LOSSLESS
    with start("run", "-m", model, "-p", letters(6000), "--temp", 0, "--json", *flags) as process:
        try:
            wait_until(lambda: stored_tokens() >= 3000)
        finally:
            process.kill()
        assert process.wait() == -signal.SIGKILL
    assert run(model, letters(6000), *flags)["cached_tokens"] >= 3000


def test_a_chat_reuses_a_reply_that_the_tokenizer_would_spell_otherwise(tmp_path):
    template = "{% for message in messages %}{{ message.role }}:{{ message.content }}</s>{% endfor %}assistant:"
    model = tiny_models.tiny(tmp_path / "model.gguf", "llama", template=template, reply="Indeed.")
    kvseq("chat", "-m", model, "-n", 20, "-c", 512, "--temp", 0, stdin=b"Hello\nAgain\n")
    first, second = report("cache", "log")["requests"]
    assert second["tokens_from_memory"] == first["prompt_tokens"] + 19  # The reply's last token was never evaluated.
