import asyncio
import base64
import csv
import io
import json
import os
import re
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from http.client import IncompleteRead
from urllib.parse import parse_qsl, urlsplit

import psutil
import pytest

from meter.admin.queries import THREADS, TooSlow
from meter.billing.keys import name_by_fingerprint
from meter.ledger import listing
from meter.ledger.books import Books
from meter.ledger.prune import prune
from meter.ledger.times import SECOND, now
from meter.wire.usage import Usage
from tests.support import eventually
from tests.support.admin import serving
from tests.support.calls import at, closed_call, put
from tests.support.commands import run
from tests.support.meter import send
from tests.support.postgres import Postgres
from tests.support.upstream import ENDING, Reply, block, delta, start

TOKEN = "s3cret: with a colon"
GUARDED = ("/", "/calls", "/metrics", "/api/report", "/api/requests", "/static/meter.css")


@pytest.fixture
def admin(meter, books):
    with serving(meter, books):
        yield meter.admin


@pytest.fixture
def calls(books):
    name_by_fingerprint(books.ledger, "a" * 16, "search", None)
    made = [
        closed_call("2026-03-01T23:30", customer="=1+1", tags={"env": "prod"}, message_id="msg_1", request_id="req_1"),
        closed_call("2026-03-02T09:00", key="b" * 16, customer='Café "A", B', reported={"cache_read_input_tokens": 7}),
        closed_call("2026-03-02T10:00", model="claude-unheard-of", message_id="msg_twice"),
        closed_call("2026-03-03T10:00", usage=None, outcome="truncated", message_id="msg_twice"),
        closed_call(usage=Usage({"input_tokens": 3}, estimated_output=9), outcome="disconnected"),
    ]
    put(books, *made)
    return made


def many(count, **fields):
    """Ten share each moment, so that pages end between calls of the same time."""
    newest = now() - 60 * SECOND
    return [closed_call(newest - number // 10, **fields) for number in range(count)]


def basic(login):
    return "Basic " + base64.b64encode(login.encode()).decode()


def test_the_api_sends_what_the_command_prints(database, meter, calls, admin):
    questions = [
        ("report", ""),
        ("report", "by=key,model&by=day&since=2026-03&tz=Asia/Kolkata"),
        ("report", "by=customer,tag:env&since=2026-03-01&until=2026-03-03"),
        ("report", "key=search&outcome=truncated&since=2026-01-01"),
        ("requests", "outcome=Truncated,disconnected"),
        ("report", "customer=nobody"),
        ("requests", ""),
        ("requests", "limit=2&until=2026-03-03"),
        ("requests", "limit=0&tag=env%3Dprod&tag=team%3D(none)"),
        ("requests", "model=claude-unheard-of"),
    ]
    for command, query in questions:
        options = [f"--{name}={value}" for name, value in parse_qsl(query)]
        for format in ("json", "csv"):
            printed = run(meter, command, *options, f"--format={format}").stdout_bytes
            assert admin(f"/api/{command}?{query}&format={format}").read() == printed
    for id in (calls[0].id, "msg_1", "req_1"):
        assert admin(f"/api/requests/{id}").read() == run(meter, "show", calls[0].id, "--format=json").stdout_bytes
    assert len(json.load(admin("/api/requests"))) == len(calls)


def test_a_charge_downloads_as_csv(calls, admin):
    lines = csv.DictReader(io.TextIOWrapper(admin("/api/requests/msg_1?format=csv")))
    assert [(line["kind"], line["quantity"], line["rate_usd"], line["cost_usd"]) for line in lines] == [
        ("input", "1000", "3", "0.003"),
        ("output", "500", "15", "0.0075"),
    ]


def test_a_bad_parameter_is_named(database, calls, admin):
    named = {
        "report?costumer=x&sinse=7d": "costumer, sinse",
        "report?limit=5": "limit",
        "report?key=a&key=b": "key",
        "report?by=colour": "by",
        "report?since=soon": "since",
        "report?since=1d&until=2d": "until",
        "report?tz=Mars": "tz",
        "report?tz=%00": "tz",
        "report?format=table": "format",
        "report?key=nobody": "key",
        "report?customer=a%00b": "customer",
        "requests?outcome=fine": "outcome",
        "requests?outcome=error,fine": "outcome",
        "requests?tag=env": "tag",
        "requests?limit=-1": "limit",
        "requests?limit=10001": "limit",
        "requests?limit=" + "9" * 5000: "limit",
        "requests?cursor=abc": "cursor",
        "requests/msg_1?since=7d": "since",
        "requests/msg_1?earlier=1": "earlier",
        "requests/msg_1?earlier=1&format=csv": "earlier",
        "requests/a%00b": "id",
    }
    for path, name in named.items():
        response = admin(f"/api/{path}")
        answer = json.load(response)
        assert (response.status, answer["parameter"]) == (400, name), path
        assert answer["error"].startswith(f"{name}: ")


def test_an_id_that_fits_no_call_or_several(calls, admin):
    assert admin("/api/requests/msg_never").status == 404
    assert "/api/report" in json.load(admin("/api/reports"))["error"]
    response = admin("/api/requests/msg_twice")
    assert response.status == 409
    assert calls[2].id in json.load(response)["error"]


def test_pages_hold_each_call_once_while_more_arrive(database, books, admin):
    wanted = put(books, *many(45, customer="A & B"))
    put(books, *many(5, customer="other"))
    path, seen = "/api/requests?customer=A+%26+B&since=1h&limit=7", []
    while path:
        response = admin(path)
        seen += [call["id"] for call in json.load(response)]
        put(books, closed_call(customer="A & B"))
        path = (link := response.getheader("Link")) and re.fullmatch(r'<(.*)>; rel="next"', link)[1]
        assert "since=1h" not in (path or "")
    assert seen == [call.id for call in sorted(wanted, key=lambda call: (call.started_at, call.id), reverse=True)]


def test_csv_holds_every_row(books, admin):
    made = put(books, *many(listing.PAGE_ROWS + 1))
    response = admin("/api/requests?format=csv")
    assert sorted(row["id"] for row in csv.DictReader(io.TextIOWrapper(response))) == sorted(call.id for call in made)
    assert response.getheader("Link") is None


@pytest.mark.parametrize("version", ["1.1", "1.0"])
def test_a_download_that_loses_its_database_fails_visibly(meter, books, monkeypatch, version):
    put(books, *many(listing.PAGE_ROWS + 1))
    read_page = listing.page

    def read_and_then_lose_the_table(*arguments):
        page = read_page(*arguments)
        with books.ledger.writing() as connection:
            connection.exec_driver_sql("DROP TABLE calls")
        return page

    monkeypatch.setattr(listing, "page", read_and_then_lose_the_table)
    with serving(meter, books), pytest.raises((IncompleteRead, ConnectionResetError)):
        if version == "1.1":
            meter.admin("/api/requests?format=csv").read()
        else:
            with socket.create_connection(("127.0.0.1", urlsplit(meter.admin_url).port), 30) as client:
                client.sendall(b"GET /api/requests?format=csv HTTP/1.0\r\nHost: localhost\r\n\r\n")
                client.makefile("rb").read()


def test_a_listing_says_when_it_reaches_pruned_days(books, admin):
    put(books, closed_call("2025-01-01"), closed_call())
    prune(books.ledger, at("2025-02-01"))
    assert "2025-02-01 were pruned" in admin("/api/requests").getheader("X-Meter-Notice")
    assert admin("/api/requests?since=1d").getheader("X-Meter-Notice") is None


def test_without_a_token_only_loopback_names_are_answered(admin):
    for host in ("localhost", "LOCALHOST:8788", "127.0.0.1:1", "127.8.9.1", "[::1]:8788"):
        assert admin("/api/report", {"Host": host}).status == 200, host
    for host in ("meter.example", "localhost.example", "127.0.0.1.example:80", "192.0.2.1", "[2001:db8::1]", ""):
        assert {admin(path, {"Host": host}).status for path in GUARDED} == {403}, host
        assert admin("/healthz", {"Host": host}).read() == b"ok\n"
        assert admin("/readyz", {"Host": host}).read() == b"no tap is running\n"


def test_a_token_guards_all_but_health(meter, upstream):
    meter.serve(upstream.url, METER_ADMIN_TOKEN=TOKEN)
    wrong = (None, "Bearer", f"Bearer {TOKEN}x", TOKEN, f"Token {TOKEN}", basic("me:no"), "Basic ?", "Bearer é")
    for path in GUARDED:
        for authorization in wrong:
            response = meter.admin(path, {"Authorization": authorization})
            assert (response.status, response.getheader("WWW-Authenticate")) == (401, 'Basic realm="meter"')
        for authorization in (f"Bearer {TOKEN}", f"bearer {TOKEN}", basic(f"me:{TOKEN}"), basic(f":{TOKEN}")):
            assert meter.admin(path, {"Authorization": authorization, "Host": "meter.example"}).status == 200
    assert {meter.admin(path, {"Host": "meter.example"}).status for path in ("/healthz", "/readyz")} == {200}
    assert TOKEN not in meter.log


def test_every_answer_has_the_policy_and_no_cors(meter, admin):
    for path in (*GUARDED, "/nothing", "/api/report?x=1", "/call?id=x"):
        headers = admin(path, {"Origin": "http://site.example"}).headers
        assert headers["Content-Security-Policy"].startswith("default-src 'none';")
        assert not [name for name in headers if name.lower().startswith("access-control")]
    assert {send(meter.admin_url, method, "/api/report").status for method in ("POST", "DELETE", "OPTIONS")} == {405}


def test_a_query_past_its_time_gives_its_thread_back(database, meter, books):
    endless = "WITH RECURSIVE up(n) AS (SELECT 1 UNION ALL SELECT n FROM up) SELECT count(*) FROM up"
    if not books.ledger.is_sqlite:
        endless = "SELECT pg_sleep(200)"

    def ask():
        with queries.ledger.reading() as connection:
            connection.exec_driver_sql(endless)

    async def fill_every_thread():
        return await asyncio.gather(*(queries.run(ask) for _ in range(THREADS + 1)), return_exceptions=True)

    with serving(meter, books, timeout=0.5) as queries:
        assert {type(error) for error in asyncio.run(fill_every_thread())} == {TooSlow}
        eventually(lambda: meter.admin("/api/report").status == 200)


def test_health_and_metrics_answer_while_the_database_hangs_or_is_down(new_meter):
    server = Postgres()
    meter = new_meter(server.new_database())
    books = Books(meter.data_dir, meter.database)
    books.ledger.prepare()
    books.ledger.close()
    try:
        with serving(meter, books, timeout=2), ThreadPoolExecutor(4 * THREADS) as clients:
            os.kill(server.pid, signal.SIGSTOP)
            try:
                waiting = [clients.submit(meter.admin, "/api/report") for _ in range(4 * THREADS)]
                while not all(answer.done() for answer in waiting):
                    assert {meter.admin(path).status for path in ("/healthz", "/metrics")} == {200}
            finally:
                os.kill(server.pid, signal.SIGCONT)
            assert {answer.result().status for answer in waiting} == {503}
            assert "no answer in 2 s" in json.load(waiting[0].result())["error"]
            eventually(lambda: meter.admin("/api/report").status == 200)
            server.stop()
            for path in ("/api/requests", "/"):
                response = meter.admin(path)
                assert (response.status, b"cannot use the database" in response.read()) == (503, True)
    finally:
        server.remove()


def test_a_stream_flows_while_the_admin_port_is_stuck_in_downloads(meter, books, upstream):
    put(books, *many(3 * listing.PAGE_ROWS, tags={"padding": "x" * 200}))
    meter.serve(upstream.url)
    port, proceed = urlsplit(meter.admin_url).port, threading.Event()
    unread = [meter.admin("/api/requests?format=csv") for _ in range(THREADS + 1)]
    assert meter.admin("/api/report?by=tag:padding,hour&since=1d").status == 200
    (admin,) = (
        child
        for child in psutil.Process(meter.process.pid).children()
        if port in (connection.laddr.port for connection in child.net_connections())
    )
    assert admin.nice() == 19
    # No query can be heavier than one that never lets its process run again.
    admin.suspend()
    upstream.reply = Reply([start(), block(), delta("Hello"), proceed, ENDING])
    stream = meter.post()
    assert any(b"Hello" in line for line in stream)
    proceed.set()
    assert b"message_stop" in stream.read()
    admin.resume()
    assert unread[0].read().count(b"\n") == 3 * listing.PAGE_ROWS + 1
