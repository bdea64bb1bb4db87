"""A running `kvseq dashboard`, traffic for it to show, and a browser."""

import contextlib
import shutil
import subprocess
from urllib.parse import urlsplit

import openai
import pytest
from playwright.sync_api import expect, sync_playwright
from support.command import start
from support.llama import load

import pykvseq

BROWSER = shutil.which("chromium") or shutil.which("google-chrome")
# The browser can resolve no name but this one, which stands for another site.
RESOLVER_RULES = "MAP other.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
PATIENCE_MILLISECONDS = 120_000

expect.set_options(timeout=PATIENCE_MILLISECONDS)


class Dashboard:
    def __init__(self, process):
        self.process = process
        self.link = process.stdout.readline().strip()
        assert self.link, process.stderr.read()
        self.address, _, self.key = self.link.partition("#key=")
        self.port = urlsplit(self.link).port
        # It asks as the page does.
        self.http = openai.DefaultHttpxClient(base_url=self.address, headers={"X-Kvseq-Key": self.key}, trust_env=False)

    def get(self, path, **query):
        response = self.http.get(f"/api/{path}", params=query)
        assert response.status_code == 200, response.text
        return response.json()


@pytest.fixture
def dashboard(store, tmp_path):
    """dashboard(*flags) starts one on a free port. It can find no libllama."""

    @contextlib.contextmanager
    def running(flags):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("LLAMA_CPP_LIB_PATH", str(tmp_path))
            process = start("dashboard", "--port", 0, *flags, **pipes)
        with process:
            try:
                server = Dashboard(process)
                with server.http:
                    yield server
            finally:
                process.terminate()
            assert "Traceback" not in process.stderr.read()
        assert process.returncode == 0

    with contextlib.ExitStack() as started:
        yield lambda *flags: started.enter_context(running(flags))


@pytest.fixture
def send(tiny):
    """send(*prompts) has a new host complete each prompt, store it and log it."""

    def send_all(*prompts, model=None, **options):
        llm = load(model or tiny(), n_threads=1, n_threads_batch=1)
        with pykvseq.attach(llm, **options) as cache:
            for prompt in prompts:
                llm(prompt, max_tokens=1, temperature=0)
                cache.flush()

    return send_all


# Playwright runs an event loop in this thread, which must be gone before a test of another module starts its own.
@pytest.fixture(scope="module")
def browser():
    if not BROWSER:
        pytest.skip("it needs chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=BROWSER, args=[f"--host-resolver-rules={RESOLVER_RULES}"])


@pytest.fixture
def page(browser):
    """A page in a new profile. An uncaught exception in any script fails the test."""
    with browser.new_context(locale="en-US") as context:
        context.set_default_timeout(PATIENCE_MILLISECONDS)
        errors = []
        context.on("weberror", lambda error: errors.append(error.error.message))
        yield context.new_page()
    assert errors == []
