"""`-hf USER/REPO[:QUANT]` picks from llama.cpp's download cache the file that llama.cpp would."""

import pytest
from support.command import kvseq, refusal, report, run

NOT_FOUND = "not in llama.cpp's download cache"
SIDE_FILES = ["mmproj", "imatrix", "mtp-a", "dflash-a", "dspark-a", "eagle3-a"]


def test_a_model_in_the_download_cache(small, tmp_path):
    snapshot = tmp_path / "hub" / "models--some--Tiny-GGUF" / "snapshots" / "abc"
    snapshot.mkdir(parents=True)
    (snapshot / "Tiny-Q8_0.gguf").symlink_to(small())
    (snapshot / "Tiny-IQ8_0.gguf").touch()
    (snapshot / "mmproj-Q8_0.gguf").touch()
    env = {"LLAMA_CACHE": str(tmp_path / "hub")}
    run(small(), "Dear Zoë,")
    for name in ("some/Tiny-GGUF", "some/Tiny-GGUF:q8_0"):
        assert report("run", "-hf", name, "-p", "Dear Zoë,", "-n", 1, env=env)["evaluated_tokens"] == 1
    assert NOT_FOUND in refusal("run", "-hf", "some/Tiny-GGUF:Q2_K", "-p", "Hi", env=env)


# Each name is SNAPSHOT/FILE. The snapshot "one" is the main branch's, and "branch" is another branch's.
@pytest.mark.parametrize(
    ("tag", "wanted", "others"),
    [
        *(("", "one/x-Q5_0", [f"one/{name}-Q8_0"]) for name in SIDE_FILES),
        (":Q8_0", "one/x-Q8_0", [f"one/{name}-Q8_0" for name in SIDE_FILES]),
        (":Q8_0", None, [f"one/{name}-Q8_0" for name in SIDE_FILES]),
        ("", "one/x-MTP-Q8_0", ["one/a-Q5_0"]),
        ("", "one/x-Q4_K_M", ["one/a-Q8_0"]),
        (":F16", "one/x.f16", ["one/a-BF16", "one/a_F16"]),
        (":UD", "one/UD-Q2_K/x", ["one/a"]),
        ("", "one/x-Q8_0-00001-of-00002", ["one/a-Q8_0-00002-of-00002"]),
        ("", "one/best-of-05-Q8_0", ["one/a"]),
        ("", "one/x-Q5_0", ["branch/x-Q4_K_M", "an-old-one/x-Q4_K_M"]),
        (":Q8_0", "branch/x-Q8_0", ["one/x-Q5_0", "an-old-one/x-Q8_0"]),
    ],
)
def test_which_download_is_the_model(tmp_path, tag, wanted, others):
    repository = tmp_path / "models--some--x"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs" / "main").write_text("one")
    (repository / "refs" / "dev").write_text("branch\n")
    names = [wanted, *others] if wanted else others
    for name in names:
        path = repository / "snapshots" / f"{name}.gguf"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("This is no model, so the refusal names the file that was chosen.")

    line = refusal("run", "-hf", f"some/x{tag}", "-p", "Hi", env={"LLAMA_CACHE": str(tmp_path)})
    if wanted:
        assert f"snapshots/{wanted}.gguf" in line
    else:
        assert NOT_FOUND in line


def test_a_download_whose_blob_is_gone_is_passed_over(small, tmp_path):
    snapshot = tmp_path / "models--some--x" / "snapshots" / "abc"
    snapshot.mkdir(parents=True)
    (snapshot / "x-Q4_K_M.gguf").symlink_to("../../blobs/gone")
    (snapshot / "x-Q8_0.gguf").symlink_to(small())
    kvseq("warm", "-m", small(), "-p", "Hi")
    outcome = report("run", "-hf", "some/x", "-p", "Hi", "-n", 1, env={"LLAMA_CACHE": str(tmp_path)})
    assert outcome["evaluated_tokens"] == 1
