"""Who may use the dashboard, and its command line."""

import os
import sys

import pytest
from support.command import USAGE_ERROR, kvseq, refusal
from support.processes import python

ASKS_AS_ANOTHER_USER = """
import encodings.idna, http.client, os, sys
os.setuid(65534)
for key in ("none", sys.argv[2]):
    connection = http.client.HTTPConnection("127.0.0.1", int(sys.argv[1]))
    connection.request("GET", "/api/overview", headers={"X-Kvseq-Key": key})
    print(connection.getresponse().status)
"""


def test_only_its_own_page_under_its_own_name_is_answered(dashboard):
    server = dashboard()
    assert server.address == f"http://127.0.0.1:{server.port}/"

    def status(path="/api/overview", **headers):
        return server.http.get(path, headers=headers).status_code

    assert status(Host=f"localhost:{server.port}") == 200
    for host in ("other.test", "localhost.other.test", "127.0.0.1.other.test", "localhost:x"):
        assert status(Host=host) == status("/", Host=host) == 403
    for origin in ("http://other.test", "null", "http://127.0.0.1:1"):
        assert status(Origin=origin) == 403
    assert status("/api/entries/0/remove") == 405  # A link changes nothing.
    assert status("/page/..%2Fmain.py") == 404

    headers = server.http.get("/").headers
    assert "default-src 'none'; script-src 'self';" in headers["Content-Security-Policy"]
    assert not any(name.startswith("access-control") for name in headers)
    del server.http.headers["X-Kvseq-Key"]
    assert status() == 403


@pytest.mark.skipif(sys.platform != "linux" or os.getuid() != 0, reason="it becomes another user")
def test_only_other_users_need_the_key(dashboard):
    server = dashboard()
    assert server.http.get("/api/overview", headers={"X-Kvseq-Key": "none"}).status_code == 200
    assert python(ASKS_AS_ANOTHER_USER, server.port, server.key).stdout.split() == ["401", "200"]


def test_bad_input_is_refused_with_its_cause(dashboard):
    server = dashboard()
    assert "cannot listen on 127.0.0.1" in refusal("dashboard", "--port", server.port)
    assert "0-65535" in refusal("dashboard", "--port", 65536)
    assert "lots" in kvseq("dashboard", "--max-size", "lots", status=USAGE_ERROR).stderr
    for path, cause in [
        ("entries/abc", "no entry has an id"),
        ("entries/a%00", "zero byte"),
        ("misses/abc", "no request in the log"),
        ("overview?order=text", "the order must be"),
        ("overview?entry_page=last", "must be a number"),
    ]:
        response = server.http.get(f"/api/{path}")
        assert response.status_code == 400
        assert cause in response.text
