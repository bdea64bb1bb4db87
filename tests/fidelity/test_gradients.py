"""Calibration differentiates llama.cpp's graphs. Its gradients agree with finite differences of the forward pass."""

import json
from pathlib import Path

import llama_cpp
import pytest
from support.architectures import write_models
from support.paths import BUILD
from support.processes import call


def errors(model):
    environment = {"LLAMA_CPP_LIB_PATH": str(Path(llama_cpp.__file__).parent / "lib")}
    (row,) = json.loads(call(BUILD / "wheel" / "bin" / "kvseq-bench", "gradient", model, env=environment).stdout)
    return row


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_a_small_model(small, family):
    assert errors(small(family))["relative error"] < 0.07  # its large weights make the differences less linear


@pytest.mark.parametrize("architecture", ["llama", "qwen3", "stablelm", "qwen2vl", "gpt2", "phi3", "deepseek2"])
def test_each_kind_of_graph(tmp_path, architecture):
    for model in write_models(tmp_path, f"^{architecture}$"):
        assert errors(model)["relative error"] < 0.03, model.name


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3", "phi3"])
def test_automatic_calibration_gets_the_same_gradient_without_llama_cpp(tmp_path, architecture):
    write_models(tmp_path, f"^{architecture}$")
    assert errors(tmp_path / f"{architecture}-dense.gguf")["error of the own pass"] < 0.01
