"""The dashboard, in a browser."""

import http.server
import threading

import pytest
from playwright.sync_api import expect

import pykvseq

RULES = "\n" + "".join(f"Shelf {number} holds {number * 7} jars of plum jam.\n" for number in range(12))
MARKUP = """<img src=x onerror="document.title='run'"><script>document.title='run'</script></pre>&amp;"""


def stored():
    return pykvseq.Store().list()["entries"]


def test_an_empty_page_fills_by_itself_and_agrees_with_stats(dashboard, send, page, store):
    server = dashboard("--max-size", "50M")
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    page.goto(server.link)
    expect(page.locator("#no-entries")).to_contain_text("Nothing is stored")
    expect(page.locator("#hit-rate")).to_contain_text("no requests yet")
    assert page.url == server.address
    assert not store.exists()

    send(RULES)
    send(RULES + "Which shelf has the most?")
    expect(page.locator("#time-saved")).to_contain_text("2 requests")
    expect(page.locator(".request")).to_have_count(2)
    stats = pykvseq.Store().stats()
    assert 0.4 < stats["token_hit_rate"] < 0.5
    shown_rate = page.locator("#hit-rate b").text_content()
    assert float(shown_rate.removesuffix("%")) == pytest.approx(100 * stats["token_hit_rate"], abs=0.1)
    expect(page.locator("#hit-rate")).to_contain_text(f"{stats['tokens_restored']} from disk")
    expect(page.locator("#store")).to_contain_text("of its cap of 50 MB")
    expect(page.locator("#models")).to_contain_text("collecting text to calibrate on")
    assert all(url.startswith(server.address) for url in asked)

    server.process.terminate()
    expect(page.get_by_role("alert")).to_contain_text("does not answer")


def test_a_miss_opens_on_the_two_texts_and_stays_open(dashboard, send, page):
    send(f"You are a grocer. Today is Monday.{RULES}", f"You are a grocer. Today is Friday.{RULES}")
    page.goto(dashboard().link)
    page.locator(".request summary", has_text="Differs at token").press("Enter")
    miss = page.locator(".request[open]")
    expect(miss.locator(".stored mark")).to_have_text(["Monday"])
    expect(miss.locator(".prompt mark")).to_have_text(["Friday"])
    expect(miss.locator(".prompt pre")).to_contain_text("You are a grocer. Today is Friday.\nShelf 0")
    expect(miss.locator(".advice")).to_contain_text("Move what changes")
    left, right = (miss.locator(side).bounding_box() for side in (".stored", ".prompt"))
    assert left["y"] == right["y"]

    send(*(f"{number} more" for number in range(10)))  # which is more than a page of them
    expect(page.locator("#request-pages")).to_contain_text("of 12")
    expect(miss.locator(".prompt mark")).to_be_visible()
    expect(miss.locator("summary")).to_be_focused()

    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_it_draws_pins_and_removes_prompts_whose_text_stays_text(dashboard, send, page):
    send(f"Notes: {MARKUP} one{RULES}", f"Notes: {MARKUP} two{RULES}{MARKUP}")
    page.goto(dashboard().link)
    expect(page.locator("#trie .block")).to_have_count(3)
    expect(page.locator("#trie .block text").first).to_contain_text("Notes: <img src=x")
    page.locator(".request summary").first.click()
    expect(page.locator(".prompt pre")).to_contain_text(f"{MARKUP} two")

    newest, oldest = page.locator("#entries tbody tr").all()
    oldest.get_by_role("button", name="Pin").press("Enter")
    expect(oldest.get_by_role("button", name="Unpin")).to_be_focused()
    assert [entry["pinned"] for entry in stored()] == [False, True]
    page.keyboard.press("Enter")
    expect(oldest.get_by_role("button", name="Pin", exact=True)).to_be_visible()
    assert [entry["pinned"] for entry in stored()] == [False, False]

    kept = stored()[1]["id"]
    newest.get_by_role("button", name="Remove").click()
    expect(page.locator("#entry-text")).to_contain_text(f"Notes: {MARKUP} two{RULES}{MARKUP}")
    assert page.title() == "kvseq dashboard"
    assert page.locator("main img, main script, dialog img, dialog script").count() == 0
    assert len(stored()) == 2
    page.get_by_role("dialog").get_by_role("button", name="Remove").click()
    expect(page.locator("#trie .block")).to_have_count(1)
    assert [entry["id"] for entry in stored()] == [kept]

    page.locator(".request summary").first.click(click_count=2)
    expect(page.locator(".side.prompt")).to_contain_text("evicted or removed")


def test_a_page_without_its_key_says_where_to_find_it(dashboard, page):
    server = dashboard("--host", "0.0.0.0")
    page.goto(server.address)
    expect(page.get_by_text("Open the whole link")).to_be_visible()
    expect(page.locator("main")).to_be_hidden()
    page.goto(server.link)
    expect(page.locator("main")).to_be_visible()
    expect(page.locator("#locked")).to_be_hidden()


class EmptyPage(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.end_headers()
        self.wfile.write(b"<body>Another site</body>")


@pytest.fixture
def other_port():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), EmptyPage) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server.server_port
        server.shutdown()


# Returns what it could read.
TRIES_TO_READ_AND_REMOVE = """async ([address, id]) => {
    const read = [];
    const attempts = [{}, { mode: "no-cors" }, { headers: { "X-Kvseq-Key": "none" } }];
    const targets = [["", "GET"], [`api/entries/${id}`, "GET"], [`api/entries/${id}/remove`, "POST"]];
    for (const options of attempts) {
        for (const [path, method] of targets) {
            read.push(await fetch(address + path, { method, ...options }).then((reply) => reply.text(), () => ""));
        }
    }
    const frame = document.createElement("iframe");
    frame.src = address;
    await new Promise((loaded) => { frame.onload = loaded; document.body.append(frame); });
    return read.join("");
}"""


def test_another_site_can_neither_read_nor_act(dashboard, send, page, other_port):
    send(RULES)
    (entry,) = stored()
    server = dashboard()
    page.goto(server.link)  # so that the browser has the key
    expect(page.locator("#entries tbody tr")).to_have_count(1)

    for host in ("other.test", "127.0.0.1"):
        page.goto(f"http://{host}:{other_port}/")
        assert page.evaluate(TRIES_TO_READ_AND_REMOVE, [server.address, entry["id"]]) == ""
        assert page.frames[1].locator("#status").count() == 0

    # After DNS rebinding, the site's own name leads to the dashboard.
    assert page.goto(f"http://other.test:{server.port}/").status == 403
    assert [after["id"] for after in stored()] == [entry["id"]]
