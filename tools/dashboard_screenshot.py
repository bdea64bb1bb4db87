"""Makes docs/dashboard.png: sends a few clients' requests through SmolLM2-135M, and photographs the dashboard.

It needs `make install` and chromium.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import llama_cpp
import models
from PIL import Image
from playwright.sync_api import sync_playwright

import pykvseq

PICTURE = Path(__file__).parent.parent / "docs" / "dashboard.png"
CAP = "150M"

PRODUCE = ("plums", "quinces", "pears", "damsons", "walnuts", "leeks", "beets")
STOCK = "".join(
    f"Bay {bay} holds {11 + bay * 17 % 60} crates of {PRODUCE[bay % len(PRODUCE)]}, picked in week {30 + bay % 9}.\n"
    for bay in range(1, 31)
)
RULES = "You answer for the stockroom of an orchard. Be brief, and name the bay.\n"
REVIEWER = "You review Python. Name the fault first, and then the fix.\n" + "".join(
    f"Rule {number}: a function named {verb}_crates() must log the bay that it changes.\n"
    for number, verb in enumerate(("add", "move", "weigh", "ship", "count", "label", "stack", "sort") * 2, start=1)
)


def run_host(model: Path, folder: Path, chats: list[tuple[str, list[str]]]) -> None:
    """Hold each chat, which is a system prompt and the user's turns."""
    llm = llama_cpp.Llama(str(model), n_ctx=2048, verbose=False)
    with pykvseq.attach(llm, directory=folder, max_size=CAP) as cache:
        for system, questions in chats:
            messages: list[Any] = [{"role": "system", "content": system}]
            for question in questions:
                messages.append({"role": "user", "content": question})
                reply: Any = llm.create_chat_completion(messages, max_tokens=24, temperature=0)
                messages.append(reply["choices"][0]["message"])
                cache.flush()


def send_traffic(folder: Path) -> None:
    model = models.fetch()
    run_host(model, folder, [(REVIEWER, ["Is a bare except ever right?", "And in ship_crates()?", "Show me."])])
    run_host(model, folder, [(RULES + STOCK, ["Where are the quinces?", "Which are the oldest?", "And the pears?"])])
    pykvseq.Store(folder, CAP).compact(auto_calibrate=False)
    clock = RULES + "The time is {}.\n" + STOCK
    run_host(
        model,
        folder,
        [
            (REVIEWER, ["Should weigh_crates() return a float?", "Why?", "What does it log?"]),
            (RULES + STOCK, ["How many crates of walnuts are left?", "In which bays?"]),
            (clock.format("09:14"), ["What is in bay 12?"]),
            (clock.format("09:26"), ["What is in bay 20?", "When was that picked?"]),
        ],
    )


def photograph(link: str) -> None:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1200, "height": 800}, locale="en-US")
        page.goto(link)
        page.locator(".request summary", has_text="Differs").first.click()
        page.locator(".sides").wait_for()
        page.mouse.move(0, 0)
        footer = page.locator("footer").bounding_box()  # It names the cache's folder.
        assert footer
        page.screenshot(path=PICTURE, full_page=True, clip={"x": 0, "y": 0, "width": 1200, "height": footer["y"]})
    Image.open(PICTURE).convert("RGB").quantize(method=Image.Quantize.MAXCOVERAGE).save(PICTURE, optimize=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        send_traffic(Path(folder))
        command = [str(Path(sys.executable).with_name("kvseq")), "dashboard", "--port", "0"]
        with subprocess.Popen([*command, "--dir", folder, "--max-size", CAP], stdout=subprocess.PIPE) as dashboard:
            try:
                assert dashboard.stdout
                photograph(dashboard.stdout.readline().decode().strip())
            finally:
                dashboard.terminate()


if __name__ == "__main__":
    main()
