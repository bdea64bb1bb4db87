"""The texts that the benchmarks read. All are made from what every Python installation has, or from a seed."""

from __future__ import annotations

import argparse
import inspect
import json
import logging
import os
import random
import shutil
import statistics
import tempfile
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from pydoc_data.topics import topics
from types import FunctionType, ModuleType

import llama_cpp
from llama_cpp._utils import suppress_stdout_stderr
from report.results import BenchError


@dataclass(frozen=True)
class Text:
    """A text, and its name in a table's caption."""

    name: str
    content: str

    def write(self, path: Path) -> Path:
        path.write_text(self.content, encoding="utf-8")
        return path

    def tokens(self, model: Path) -> list[int]:
        return _load_vocabulary(model).tokenize(self.content.encode(), special=True)

    def shortened(self, model: Path, n_tokens: int) -> Text:
        """Return about the first `n_tokens` tokens of the text."""
        vocabulary = _load_vocabulary(model)
        tokens = vocabulary.tokenize(self.content.encode(), add_bos=False)[:n_tokens]
        return Text(self.name, vocabulary.detokenize(tokens).decode(errors="ignore"))


def _load_vocabulary(model: Path) -> llama_cpp.Llama:
    try:
        with suppress_stdout_stderr(disable=False):  # llama.cpp warns about the context of a bare vocabulary.
            return llama_cpp.Llama(str(model), vocab_only=True, verbose=False)
    except ValueError as error:
        raise BenchError(str(error)) from error


def read_text(path: Path) -> Text:
    return Text(path.name, path.read_text("utf-8-sig"))


def manual() -> Text:
    chapters = ("execmodel", "types", "specialnames", "compound")
    return Text("Python's reference manual", "\n".join(topics[name] for name in chapters))


def source_code() -> Text:
    return Text("Python source", inspect.getsource(argparse))


def code_and_prose() -> Text:
    """Return text to fit on, which shares nothing with `manual`."""
    return Text("code and prose", inspect.getsource(json.encoder) + topics["debugger"] + topics["formatstrings"])


def _documented_functions(*modules: ModuleType) -> list[FunctionType]:
    functions = []
    for module in modules:
        for name, function in inspect.getmembers(module, inspect.isfunction):
            if function.__doc__ and not name.startswith("_"):
                functions.append(function)
    return functions


def _chat_about(*modules: ModuleType) -> Text:
    """Return a ChatML conversation, whose answers are those modules' docstrings."""
    turns = []
    for function in _documented_functions(*modules):
        turns.append(f"<|im_start|>user\nWhat does {function.__module__}.{function.__name__} do?<|im_end|>\n")
        turns.append(f"<|im_start|>assistant\n{inspect.getdoc(function)}<|im_end|>\n")
    return Text("a chat", "".join(turns))


def chat() -> Text:
    return _chat_about(statistics, tempfile, inspect, logging)


def agent_prompt() -> Text:
    """Return a system prompt that offers some of the standard library's functions as tools."""
    lines = ["You are an assistant that manages the user's files. Call one tool at a time. These are the tools:"]
    for function in _documented_functions(shutil, os):
        parameters = list(inspect.signature(function).parameters)
        tool = {"name": function.__name__, "description": inspect.getdoc(function), "parameters": parameters}
        lines.append(json.dumps(tool))
    return Text("an agent's prompt", "\n".join(lines))


def documents() -> list[Text]:
    """Return one text of each kind that a cache commonly holds."""
    return [manual(), source_code(), chat(), agent_prompt()]


def mixed_traffic() -> list[Text]:
    """Return twelve prompts of prose, code and chat, which share nothing with `documents`."""
    prose = [Text(name, topics[name]) for name in ("formatstrings", "debugger", "string-methods", "typesseq")]
    sources = map(import_module, ("difflib", "tarfile", "zipfile", "smtplib"))
    code = [Text(module.__name__, inspect.getsource(module)) for module in sources]
    subjects = ["ast dis gzip", "codecs base64 uuid", "ipaddress traceback", "pydoc warnings doctest"]
    return prose + code + [_chat_about(*map(import_module, names.split())) for names in subjects]


def odd_texts() -> list[Text]:
    """Return texts that are unlike any that a calibration fits on."""
    generator = random.Random(0)
    log_lines = []
    for number in range(200):
        path = f"/v1/{generator.getrandbits(24):x}"
        log_lines.append(json.dumps({"at": 1_700_000_000 + 7 * number, "path": path, "ms": generator.randrange(900)}))
    chinese_words = "我们 今天 学校 问题 发展 经济 因为 所以 已经 可以 城市 研究 重要 时间 的 了 在 是 。"
    return [
        Text("JSON logs", "\n".join(log_lines)),
        Text("digits", "".join(generator.choices("0123456789", k=4000))),
        Text("Chinese", "".join(generator.choices(chinese_words.split(), k=2500))),
        Text("one token repeated", " the" * 4000),
    ]


def names_of(texts: list[Text]) -> str:
    *others, last = [text.name for text in texts]
    return f"{', '.join(others)} and {last}" if others else last
