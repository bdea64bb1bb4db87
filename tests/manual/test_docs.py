"""The README and the manual are true: their examples run, their links resolve, and their flags exist.

Each page's examples run in a new folder that holds the files which the manual assumes, made from a tiny model. The
shell lines run first, in order. The Python blocks then run as one program. A line that starts a server leaves it
running until the page ends, or starts another.
"""

import contextlib
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

import llama_server
import pytest
import tiny_models
from support import COMMAND, PROSE, ROOT, kvseq

PAGES = {path.name: path for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}

# Lines that are not run here, because they build, install, test or benchmark. Each has tests of its own, or takes
# minutes. These are patterns for a line's start.
NOT_RUN = (
    r"make ",
    r"(KVSEQ_SERVE_ONLY=1 )?pip install ",
    r"cmake ",
    r"patches/apply\.sh ",
    r"\.ci/run\b",
    r"(\.venv/bin/)?python bench/\S+\.py\b",
)

# Lines that run to their end. They use nothing outside the page's folder and its server.
RUN = (
    r"kvseq ",
    r"python -m pykvseq (push|pull) ",
    r"curl http://localhost:\d+/",
    r'\(echo "[^"]*"; cat \w+\.txt\) > \w+\.txt$',
)


class ServerKind(NamedTuple):
    command: str
    default_port: int
    ready_path: str


SERVERS = (
    ServerKind("kvseq serve ", default_port=8080, ready_path="/health"),
    ServerKind("build/bin/llama-server ", default_port=8080, ready_path="/health"),
    ServerKind("python -m pykvseq.server ", default_port=8000, ready_path="/v1/models"),
)

# Code blocks in these languages are for reading. A block with no language is pseudo-code, or a listing.
LANGUAGES_NOT_RUN = ("", "text", "c", "cpp", "json", "cmake")

CHAT_TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }}</s>{% endfor %}assistant: "
TIMEOUT_SECONDS = 300


def code_blocks(page):
    """Return the language and the text of each fenced block, including those that are indented in a list."""
    blocks = re.findall(r"^ *```(.*?)\n(.*?)^ *```", PAGES[page].read_text(), re.MULTILINE | re.DOTALL)
    return [(language, textwrap.dedent(text)) for language, text in blocks]


def shell_lines(page):
    """Return the commands in the page's sh blocks, without their comments."""
    script = "".join(text for language, text in code_blocks(page) if language == "sh")
    lines = script.replace("\\\n", " ").splitlines()
    commands = [re.sub(r"(^|\s+)# .*", "", line) for line in lines]
    return [command for command in commands if command]


def python_program(page):
    return "".join(text for language, text in code_blocks(page) if language == "python")


def starts_with_any(line, patterns):
    return any(re.match(pattern, line) for pattern in patterns)


def server_started_by(line):
    return next((kind for kind in SERVERS if line.startswith(kind.command)), None)


def lines_to_run(page):
    return [line for line in shell_lines(page) if starts_with_any(line, RUN) or server_started_by(line)]


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def assert_no_warning(log, command):
    """kvseq turns most failures into warnings, so an example that exits with 0 may still have failed."""
    if command.startswith("kvseq serve "):
        warning = r"^kvseq: (?!listening on|caching:|\d+ tokens: ).*"
    elif command.startswith("kvseq "):
        warning = r"kvseq: warning: .*"
    elif command.startswith("python"):
        warning = r"^kvseq: (?!\d+ tokens: ).*"
    else:
        warning = r"\bW srv .*kvseq: .*"
    # Python and llama-server log notes as warnings. The advice to calibrate is the only note that is expected.
    found = [line for line in re.findall(warning, log, re.MULTILINE) if "kvseq calibrate" not in line]
    assert found == [], command


class Reader:
    """Follows a page's examples in a folder, as a reader of the manual would."""

    def __init__(self, folder):
        self.folder = folder
        # The manual's made-up places and names, and those that stand in for them here.
        self.places = {
            "s3://": f"file://{folder}/",
            "/mnt/": f"{folder}/",
            "my.gguf": "model.gguf",
            "my.txt": "prompt.txt",
        }
        self.server = contextlib.ExitStack()
        (folder / "bucket" / "kv").mkdir(parents=True)
        (folder / "build" / "bin").mkdir(parents=True)
        (folder / "build" / "bin" / "llama-server").symlink_to(llama_server.PROGRAM)
        # This makes an HTTP error a failure of curl, and keeps its requests away from any proxy.
        (folder / ".curlrc").write_text('fail\nsilent\nshow-error\nnoproxy = "*"\n')

        # HOST and PORT would override the flags of the Python server.
        self.environment = {name: value for name, value in os.environ.items() if name not in ("HOST", "PORT")}
        programs = [COMMAND.parent, Path(sys.executable).parent, llama_server.PROGRAM.parent, os.environ["PATH"]]
        self.environment |= {
            "PATH": os.pathsep.join(map(str, programs)),
            "KVSEQ_DIR": str(folder / "cache"),
            "CURL_HOME": str(folder),
        }

    def run_line(self, line):
        self._run(["sh", "-c", self._localize(line)], name=line)

    def run_python(self, program):
        self._run([sys.executable, "-c", self._localize(program)], name="python")

    def start_server(self, line, kind):
        self.stop_server()
        self.server.enter_context(self._serving(line, kind))

    def stop_server(self):
        self.server.close()

    def _localize(self, text):
        for place, stand_in in self.places.items():
            text = text.replace(place, stand_in)
        assert "localhost" not in text, f"the page has started no server for this: {text}"
        return text

    def _run(self, command, name):
        done = subprocess.run(
            command,
            cwd=self.folder,
            env=self.environment,
            input="Hello\n",  # A chat reads its messages from here.
            capture_output=True,
            text=True,
            errors="replace",
            timeout=TIMEOUT_SECONDS,
        )
        assert done.returncode == 0, (name, done.stderr[-2000:])
        assert_no_warning(done.stderr, name)

    @contextlib.contextmanager
    def _serving(self, line, kind):
        """Run a server on a free loopback port, which stands in for its default one."""
        port = free_port()
        command = f"exec {self._localize(line)} --host 127.0.0.1 --port {port}"
        log_path = self.folder / "server.log"
        with log_path.open("wb") as log:
            process = subprocess.Popen(
                ["sh", "-c", command], cwd=self.folder, env=self.environment, stdout=log, stderr=log
            )

        def is_ready():
            assert process.poll() is None, (line, log_path.read_text(errors="replace")[-2000:])
            with socket.socket() as client:
                if client.connect_ex(("127.0.0.1", port)) != 0:
                    return False
            request = ["curl", f"http://127.0.0.1:{port}{kind.ready_path}"]
            return subprocess.run(request, env=self.environment, capture_output=True).returncode == 0

        default_address = f"localhost:{kind.default_port}"
        self.places[default_address] = f"127.0.0.1:{port}"
        try:
            llama_server.wait_until(is_ready)
            yield
            assert process.poll() is None, (line, log_path.read_text(errors="replace")[-2000:])
        finally:
            del self.places[default_address]
            process.terminate()
            try:
                process.wait(TIMEOUT_SECONDS)
            finally:
                process.kill()
        assert_no_warning(log_path.read_text(errors="replace"), line)


@pytest.fixture(scope="module")
def assumed_files(tmp_path_factory):
    """A folder with the files that the manual assumes its reader has."""
    folder = tmp_path_factory.mktemp("manual")
    model = tiny_models.tiny(folder / "model.gguf", "llama", template=CHAT_TEMPLATE)
    shutil.copy(model, folder / "draft.gguf")
    prompt = PROSE[:500]
    (folder / "prompt.txt").write_text(prompt)
    (folder / "request.json").write_text(json.dumps({"messages": [{"role": "user", "content": prompt}]}))
    with llama_server.serving(model, "-np", 1, "--slot-save-path", folder, kvseq=False) as server:
        server.complete(prompt)
        server.http.post("/slots/0?action=save", json={"filename": "slot.bin"}).raise_for_status()
    return folder


@pytest.mark.parametrize("page", PAGES)
def test_every_example_is_run_or_listed_as_not_run(page):
    for language, text in code_blocks(page):
        assert language in ("sh", "python", *LANGUAGES_NOT_RUN), text
        if language in LANGUAGES_NOT_RUN:
            assert not re.search(r"^(\$|kvseq|python|curl|import) ", text, re.MULTILINE), "mark it as sh or python"

    runnable = lines_to_run(page)
    unknown = [line for line in shell_lines(page) if line not in runnable and not starts_with_any(line, NOT_RUN)]
    assert unknown == []


@pytest.mark.parametrize("page", [page for page in PAGES if lines_to_run(page) or python_program(page)])
def test_the_examples_run(page, assumed_files, tmp_path):
    shutil.copytree(assumed_files, tmp_path, dirs_exist_ok=True)
    reader = Reader(tmp_path)
    try:
        for line in lines_to_run(page):
            kind = server_started_by(line)
            if kind:
                reader.start_server(line, kind)
            else:
                reader.run_line(line)
        if python_program(page):
            reader.run_python(python_program(page))
    finally:
        reader.stop_server()


@pytest.mark.parametrize("page", PAGES)
def test_the_make_targets_and_scripts_exist(page):
    """These are not run here, so at least their names are checked, in the examples and in the text."""
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    commands = shell_lines(page) + re.findall(r"`([^`\n]+)`", PAGES[page].read_text())
    for command in commands:
        if target := re.match(r"make ([a-z][\w-]*)", command):
            assert target[1] in targets
        if re.match(r"(\.venv/bin/)?(python|pytest) ", command):
            for script in re.findall(r"(?:bench|tests)/\S+\.py", command):
                assert (ROOT / script).exists()


def anchors_of(path):
    """Return the anchors that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists()
        if anchor:
            assert anchor in anchors_of(target), file


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", text))


@pytest.mark.parametrize(
    ("page", "other_flags"),
    [("cli.md", set()), ("files.md", {"--slot-save-path"}), ("levels.md", set()), ("store.md", set())],
)
def test_help_has_every_flag_that_the_manual_names(page, other_flags):
    commands = re.findall(r"^  (\w+) ", kvseq("--help").stdout, re.MULTILINE)
    help_text = "".join(kvseq(command, "--help").stdout for command in commands)
    assert flags_in(PAGES[page].read_text()) - flags_in(help_text) == other_flags
