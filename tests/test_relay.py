"""The tap on real sockets: what passes, what is recorded, and how calls end."""

import gzip
import http.client
import json
import select
import socket
import socketserver
import ssl
import subprocess
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import psutil
import pytest
import trustme

from tests.support import eventually, free_port, program
from tests.support.meter import KEY, ask, send
from tests.support.upstream import (
    CUT,
    ENDING,
    PING,
    STOP,
    Reply,
    Upstream,
    answer,
    block,
    delta,
    error,
    message,
    start,
    totals,
)


def connect(tap):
    address = urlsplit(tap.url)
    return socket.create_connection((address.hostname, address.port), timeout=20)


def head(length, path="/v1/messages", extra=""):
    return f"POST {path} HTTP/1.1\r\nHost: m\r\nx-api-key: {KEY}\r\nContent-Length: {length}\r\n{extra}\r\n".encode()


def read_all(client):
    return b"".join(iter(lambda: client.recv(2**16), b""))


def own_error(response):
    body = json.loads(response.read())
    assert body["type"] == "error"
    return response.status, body["error"]["type"], body["error"]["message"]


def pick(call, *names):
    return tuple(call[name] for name in names)


def resident_bytes(tap):
    return sum(process.memory_info().rss for process in psutil.Process(tap.process.pid).children())


def test_a_call_passes_untouched_and_is_recorded(tap, upstream, database):
    body = b'{"z":1,  "model":"claude-haiku-4-5","stream":true,"a":{"signature":"\\u00e9\xc3\xa9"}}'
    replied = [("Request-Id", "req_1"), ("Set-Cookie", "a=1"), ("Set-Cookie", "b=2"), ("X-Odd", "\xe9")]
    upstream.reply = Reply(answer("claude-haiku-4-5-20251001", cache_read_input_tokens=7), headers=replied)
    own = {"x-meter-customer": "Åcme".encode(), "x-meter-tags": "a=1, b = two", "x-claude-code-session-id": "s1"}
    response = tap.post(body, "/v1/messages?beta=true", headers={"Anthropic-Beta": "future-2099-01-01", **own})
    assert response.read() == upstream.requests[0].sent
    [request] = upstream.requests
    assert (request.target, request.body) == ("/v1/messages?beta=true", body)
    assert request.headers == [
        ("Host", f"localhost:{upstream.port}"),
        ("x-api-key", KEY),
        ("Content-Type", "application/json"),
        ("Anthropic-Beta", "future-2099-01-01"),
        ("x-claude-code-session-id", "s1"),
        ("Content-Length", str(len(body))),
    ]
    call = tap.call()
    assert response.getheaders() == [
        ("Content-Type", "text/event-stream; charset=utf-8"),
        *replied,
        ("Transfer-Encoding", "chunked"),
        ("X-Accel-Buffering", "no"),
        ("x-meter-id", call["id"]),
    ]
    assert {name: call[name] for name in call if not name.endswith(("_ms", "_at")) and name not in ("id", "key")} == {
        "endpoint": "/v1/messages",
        "stream": True,
        "status": 200,
        "customer": "Åcme",
        "batch_id": None,
        "tags": {"session": "s1", "a": "1", "b": "two"},
        "message_id": "msg_1",
        "request_id": "req_1",
        "requested_model": "claude-haiku-4-5",
        "model": "claude-haiku-4-5-20251001",
        "outcome": "complete",
        "stop_reason": "end_turn",
        "error_type": None,
        "usage_basis": "reported",
        "cost_usd": "0.0035007",
        "input_tokens": 1000,
        "cache_read_tokens": 7,
        "cache_write_5m_tokens": 0,
        "cache_write_1h_tokens": 0,
        "output_tokens": 500,
        "web_search_requests": 0,
    }
    assert call["stream"] is True


def test_targets_arrive_as_sent_under_the_prefix(meter, upstream):
    tap = meter.serve(f"{upstream.url}/base/")
    targets = ["/v1/a%2Fb/../c?x=%7e&x=+", "//other/x", "/v1/models?limit=1000", "/metrics", "/a?"]
    for target in [*targets, "http://other.invalid/y?z"]:
        tap.get(target).read()
    assert [request.target for request in upstream.requests] == [f"/base{target}" for target in [*targets, "/y?z"]]
    assert {pick(call, "cost_usd", "outcome") for call in tap.calls(6)} == {("0", "complete")}


def test_any_spelling_of_the_path_is_metered(tap):
    for path in ("/v1/messages/", "//v1//messages", "/v1/%6dessages", "/api/v1/x/../Messages", "/v1/sessions"):
        tap.post(path=path).read()
    assert [call["cost_usd"] for call in tap.calls(5)] == ["0.0105"] * 4 + [None]


def test_hop_by_hop_headers_stop_and_long_ones_pass(tap, upstream):
    hops = {"Connection": "X-Hop", "X-Hop": "1", "Keep-Alive": "5", "TE": "trailers", "Proxy-Authorization": "x"}
    long = {"X-Long": "x" * 30_000}
    upstream.reply = Reply(answer(), headers=[*hops.items(), *long.items()])
    response = tap.post(headers={**hops, **long, "Upgrade": "h2c", "Accept-Encoding": "gzip, deflate, br, zstd"})
    response.read()
    for passed in (dict(upstream.requests[0].headers), dict(response.getheaders())):
        assert not passed.keys() & {*hops, "Upgrade"} and passed["X-Long"] == long["X-Long"]
    assert upstream.requests[0].header("accept-encoding") == "gzip, deflate"


def test_an_offer_to_upgrade_is_declined_with_the_body_intact(tap, upstream):
    assert tap.post(headers={"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c"}).read()
    assert upstream.requests[0].body == ask()


def test_cookies_redirects_and_errors_are_the_clients_business(tap, upstream):
    upstream.reply = Reply([b""], 307, None, [("Location", "/elsewhere"), ("Set-Cookie", "a=1")], framing="length")
    moved = tap.post()
    assert (moved.status, moved.getheader("Location"), moved.getheader("Content-Type")) == (307, "/elsewhere", None)
    upstream.reply = Reply.error(429, "rate_limit_error", headers=[("retry-after", "120")], gzip=True)
    limited = tap.post(key=None, headers={"Authorization": f"Bearer {KEY}"})
    assert (limited.status, limited.getheader("retry-after")) == (429, "120")
    assert limited.read() == upstream.requests[1].sent and upstream.requests[1].header("cookie") is None
    upstream.reply = Reply.json(b"<html>", 529, content_type="text/html")
    tap.post().read()
    calls = tap.calls(3)
    assert [pick(call, "outcome", "error_type", "cost_usd") for call in calls] == [
        ("complete", None, "0"),
        ("error", "rate_limit_error", "0"),
        ("error", "overloaded_error", "0"),
    ]
    assert len({call["key"] for call in calls}) == 1 and upstream.connections == 1


@pytest.mark.parametrize("packed", [False, True])
def test_each_chunk_arrives_at_once(tap, upstream, packed):
    gates = [threading.Event() for _ in range(3)]
    split = delta("é")
    cut = split.index(b"\xc3") + 1
    upstream.reply = Reply([start(), gates[0], PING, gates[1], split[:cut], gates[2], split[cut:], ENDING], gzip=packed)
    response, unpack = tap.post(), zlib.decompressobj(31).decompress if packed else bytes
    for gate, expected in zip(gates, (start(), PING, split[:cut]), strict=True):
        assert unpack(response.read1()) == expected
        gate.set()
    assert unpack(response.read()) == split[cut:] + ENDING
    assert tap.call()["cost_usd"] == "0.0105"


def test_times_match_the_scripted_delays(tap, upstream):
    thinking = [block("thinking"), 0.3, delta("hm", "thinking")]
    upstream.reply = Reply([start(), *thinking, block(index=1), 0.4, delta("Hi", index=1), 0.2, ENDING])
    began = time.monotonic()
    response, seen = tap.post(), {}
    for line in response:
        seen |= {mark: (time.monotonic() - began) * 1000 + 1 for mark in (b'"hm"', b'"Hi"') if mark in line}
    upstream.reply = Reply.json(message())
    tap.post(ask(stream=False)).read()
    streamed, whole = tap.calls(2)
    # No sooner than the upstream sent it, and no later than the client saw it.
    assert 300 <= streamed["ttft_ms"] <= seen[b'"hm"'] and 700 <= streamed["first_text_ms"] <= seen[b'"Hi"']
    assert streamed["duration_ms"] >= 900
    assert pick(whole, "stream", "ttft_ms", "first_text_ms") == (False, None, None)


def test_framings_of_a_reply(tap, upstream):
    hints = b"HTTP/1.1 103 Early Hints\r\nLink: x\r\n\r\n"
    trailed = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2;x=1\r\nok\r\n0\r\nX-Sum: 1\r\n\r\n"
    for reply, method, status, body in [
        (Reply(answer(), framing="close"), "POST", 200, b"".join(answer())),
        (Reply(answer(), framing="length"), "POST", 200, b"".join(answer())),
        (Reply.json({}), "HEAD", 200, b""),
        (Reply([b"HTTP/1.1 204 No Content\r\n\r\n"], framing="raw"), "DELETE", 204, b""),
        (Reply([hints, 0.05, trailed[:20], 0.05, trailed[20:]], framing="raw"), "GET", 200, b"ok"),
    ]:
        upstream.reply = reply
        response = tap.post() if method == "POST" else tap.get("/api/hello", method=method)
        assert (response.status, response.read(), response.getheader("Link")) == (status, body, None)
    assert [pick(call, "outcome", "cost_usd") for call in tap.calls(5)] == [
        *[("complete", "0.0105")] * 2,
        *[("complete", "0")] * 3,
    ]


def test_old_pipelined_and_expectant_clients(tap, upstream):
    with connect(tap) as client:
        client.sendall(head(len(ask())).replace(b"1.1", b"1.0") + ask())
        assert read_all(client).partition(b"\r\n\r\n")[2] == b"".join(answer())
    with connect(tap) as client:
        client.sendall(head(len(ask())) + ask() + head(len(ask()), extra="Connection: close\r\n") + ask())
        assert read_all(client).count(b"\r\n0\r\n\r\n") == 2
    with connect(tap) as client:
        client.sendall(head(len(ask()), extra="Expect: 100-continue\r\nConnection: close\r\n"))
        assert client.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        client.sendall(ask())
        assert STOP in read_all(client) and upstream.requests[-1].header("expect") is None
    tap.calls(4)


def test_large_and_compressed_requests(tap, upstream):
    large, packed = ask(system="x" * 31 * 2**20), gzip.compress(ask("claude-opus-5"))
    tap.post(large).read()
    tap.post(packed, headers={"Content-Encoding": "gzip"}).read()
    connection = http.client.HTTPConnection(urlsplit(tap.url).netloc)
    for path in ("/v1/messages", "/v1/files"):
        connection.request("POST", path, iter([large[:9], large[9 : 2**21]]))
        connection.getresponse().read()
    assert [request.body for request in upstream.requests] == [large, packed, *[large[: 2**21]] * 2]
    assert [call["requested_model"] for call in tap.calls(4)] == ["claude-sonnet-4-6", "claude-opus-5", None, None]


def test_requests_past_the_limit_get_413(tap, upstream):
    for path, megabytes in (("/v1/messages", 32), ("/v1/messages/batches", 256), ("/v1/files", 500)):
        response = send(
            tap.url, "POST", path, None, {"Content-Length": megabytes * 2**20 + 1, "Expect": "100-continue"}
        )
        status, kind, cause = own_error(response)
        assert (status, kind) == (413, "request_too_large") and f"{megabytes} MB" in cause
    connection = http.client.HTTPConnection(urlsplit(tap.url).netloc)
    connection.request("POST", "/v1/messages", iter([bytes(2**20)] * 33))
    assert connection.getresponse().status == 413 and not upstream.requests
    assert {pick(call, "outcome", "cost_usd") for call in tap.calls(4)} == {("rejected", "0")}


def test_bad_meter_headers_are_refused_by_name(tap, upstream):
    many = ",".join(f"t{number}=1" for number in range(33))
    for name, value in [
        ("tags", "plain"),
        ("tags", "a b=1"),
        ("tags", many),
        ("customer", "c" * 300),
        ("customer", b"\xff"),
    ]:
        status, _, cause = own_error(tap.post(headers={f"x-meter-{name}": value}))
        assert status == 400 and f"x-meter-{name}" in cause
    assert not upstream.requests


def test_a_long_line_and_repeated_message_ids(tap, upstream):
    upstream.reply = Reply([start(), delta("x" * 2 * 2**20), ENDING])
    for _ in range(2):
        assert tap.post().read() == upstream.requests[0].sent
    assert [pick(call, "message_id", "cost_usd") for call in tap.calls(2)] == [("msg_1", "0.0105")] * 2
    assert "several calls" in tap.run("show", "msg_1", check=False).stderr


def test_an_error_inside_a_stream(tap, upstream):
    for script in ([start(), delta("x" * 40), error()], [error()]):
        upstream.reply = Reply(script)
        assert tap.post().read() == b"".join(script)
    assert [pick(call, "status", "outcome", "error_type", "usage_basis", "cost_usd") for call in tap.calls(2)] == [
        (200, "error", "overloaded_error", "estimated", "0.00315"),
        (200, "error", "overloaded_error", "reported", "0"),
    ]


def test_a_stream_that_the_upstream_cuts_fails_for_the_client(tap, upstream):
    events = [start(), delta("x" * 400)]
    for reply in (Reply([*events, CUT]), Reply([*events, CUT, STOP], framing="length"), Reply(events, framing="close")):
        upstream.reply = reply
        with pytest.raises(http.client.IncompleteRead) as raised:
            tap.post().read()
        assert raised.value.partial == b"".join(events)
    upstream.reply = Reply(events)
    assert tap.post().read() == b"".join(events)
    assert {pick(call, "outcome", "usage_basis", "output_tokens") for call in tap.calls(4)} == {
        ("truncated", "estimated", 100)
    }


def test_a_slow_client_gets_all_that_came_before_a_cut(tap, upstream):
    upstream.reply = Reply([start(), *[delta("x" * 4000)] * 2000, totals(), CUT])
    response = tap.post()
    time.sleep(0.5)
    with pytest.raises(http.client.IncompleteRead) as raised:
        response.read()
    assert raised.value.partial == upstream.requests[0].sent
    assert pick(tap.call(), "outcome", "usage_basis", "output_tokens") == ("truncated", "reported", 500)


def test_a_client_that_leaves_cancels_the_call_even_in_silence(tap, upstream):
    upstream.reply = Reply([start(cache_read_input_tokens=50) + delta("x" * 2048), threading.Event()])
    response = tap.post()
    response.read1()
    response.close()
    assert upstream.requests[0].hung_up.wait(10)
    fields = pick(tap.call(), "outcome", "usage_basis", "input_tokens", "cache_read_tokens", "output_tokens")
    assert fields == ("disconnected", "estimated", 1000, 50, 512)


def test_leaving_before_any_reply_is_unknown_and_before_sending_is_free(tap, upstream):
    upstream.reply = Reply([threading.Event()], framing="raw")
    with connect(tap) as client:
        client.sendall(head(len(ask())) + ask())
        eventually(lambda: upstream.requests)
    with connect(tap) as client:
        client.sendall(head(100, extra="Expect: 100-continue\r\n"))
        client.recv(100)
    assert [pick(call, "outcome", "usage_basis", "input_tokens", "cost_usd") for call in tap.calls(2)] == [
        ("disconnected", "unknown", None, None),
        ("disconnected", "reported", 0, "0"),
    ]


def test_drain_reads_on_for_the_exact_count(meter, upstream):
    tap, left = meter.serve(upstream.url, "--on-disconnect=drain"), threading.Event()
    upstream.reply = Reply([start(), left, 0.2, *[delta("x" * 4000)] * 500, ENDING])
    tap.post().close()
    left.set()
    assert pick(tap.call(), "outcome", "usage_basis", "cost_usd") == ("disconnected", "reported", "0.0105")


@pytest.mark.parametrize("pieces", [3, 150], ids=["at the end", "in the middle"])
def test_clients_that_leave_while_chunks_flow_are_still_counted_exactly(meter, upstream, pieces):
    tap = meter.serve(upstream.url, "--on-disconnect=drain")
    upstream.reply = Reply([start(), *[delta("hello"), 0.0002] * pieces, ENDING])
    for number in range(60):
        with connect(tap) as client:
            client.sendall(head(len(ask())) + ask())
            client.recv(100)
            time.sleep(number / 20_000)
    assert {pick(call, "usage_basis", "cost_usd") for call in tap.calls(60)} == {("reported", "0.0105")}
    tap.stop()


def test_drain_does_not_wait_long_for_a_client_that_has_stopped_reading(meter, upstream):
    tap = meter.serve(upstream.url, "--on-disconnect=drain", "--client-timeout=30")
    upstream.reply = Reply([start(), *[delta("x" * 2**16)] * 500, ENDING])
    with tap.post():
        assert pick(tap.call(), "outcome", "usage_basis", "cost_usd") == ("disconnected", "reported", "0.0105")


def test_a_trailer_without_end_is_cut_off(tap, upstream):
    opening = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
    trailer = b"0\r\nX: " + b"x" * 2**22
    upstream.reply = Reply([opening + b"%x\r\n%b\r\n" % (len(start()), start()), trailer, 60], framing="raw")
    with pytest.raises(http.client.IncompleteRead):
        tap.post().read()
    assert tap.call()["outcome"] == "truncated"


def test_only_silence_times_out(meter, upstream):
    tap = meter.serve(upstream.url, "--idle-timeout=1.5")
    upstream.reply = Reply([start(), *[0.2, PING] * 15, ENDING])
    assert tap.post().read().endswith(STOP)
    upstream.reply = Reply([threading.Event()], framing="raw")
    assert own_error(tap.post()) == (504, "timeout_error", "meter: the upstream was silent for 1.5 seconds")
    upstream.reply = Reply([start(), threading.Event()])
    with pytest.raises(http.client.IncompleteRead):
        tap.post().read()
    assert [pick(call, "outcome", "cost_usd") for call in tap.calls(3)] == [
        ("complete", "0.0105"),
        ("truncated", None),
        ("truncated", "0.003015"),
    ]


def test_an_upstream_that_refuses_costs_nothing(meter):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        tap = meter.serve(f"http://127.0.0.1:{closed.getsockname()[1]}")
        status, kind, cause = own_error(tap.post())
    assert (status, kind) == (502, "api_error") and "Connection refused" in cause
    assert pick(tap.call(), "outcome", "status", "cost_usd") == ("error", 502, "0")


def test_an_upstream_that_hangs_up_or_talks_nonsense_is_not_tried_again(tap, upstream):
    for script in ([CUT], [b"\x00nonsense\r\n\r\n"], [b"HTTP/1.1 200 OK\r\nX: " + b"x" * 2**21, 5]):
        upstream.reply = Reply(script, framing="raw")
        assert own_error(tap.post())[:2] == (502, "api_error")
    assert len(upstream.requests) == 3
    assert {pick(call, "outcome", "usage_basis") for call in tap.calls(3)} == {("truncated", "unknown")}


def test_replies_that_cannot_be_read_still_flow(tap, upstream):
    packer = zlib.compressobj(wbits=31)
    megabyte = packer.compress(bytes(2**20)) + packer.flush(zlib.Z_FULL_FLUSH)
    bomb = megabyte + (packer.compress(bytes(2**20)) + packer.flush(zlib.Z_FULL_FLUSH)) * 4000
    before = resident_bytes(tap)
    for reply in (
        Reply([bomb], headers=[("Content-Encoding", "gzip")]),
        Reply([b"not gzip"], headers=[("Content-Encoding", "gzip")]),
        Reply(answer(), headers=[("Content-Encoding", "br")]),
        Reply([bytes(range(256)) * 100]),
        Reply.json(b"[" * 100_000),
        Reply.json(message(input_tokens=10**40)),
    ):
        upstream.reply = reply
        assert tap.post().read() == upstream.requests[-1].sent
    upstream.reply = Reply(answer("nul\0model"))
    tap.post().read()
    *unread, odd = tap.calls(7)
    assert {pick(call, "usage_basis", "input_tokens", "cost_usd") for call in unread} == {("unknown", None, None)}
    assert pick(odd, "model", "input_tokens", "cost_usd") == ("nul\ufffdmodel", 1000, None)
    assert resident_bytes(tap) - before < 300 * 2**20


def test_a_client_that_does_not_read_holds_the_upstream_back_and_is_dropped(meter, upstream):
    tap = meter.serve(upstream.url, "--client-timeout=2")
    upstream.reply = Reply([start(), *[delta("x" * 2**16)] * 2000, ENDING])
    with tap.post():
        assert upstream.requests[0].hung_up.wait(30)
    assert len(upstream.requests[0].sent) < 40 * 2**20
    assert tap.call()["outcome"] == "disconnected"


def test_an_upstream_that_does_not_read_holds_an_upload_back(meter):
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        tap = meter.serve(f"http://127.0.0.1:{deaf.getsockname()[1]}")
        with connect(tap) as client:
            client.sendall(head(400 * 2**20, "/v1/files"))
            sent = 0
            while select.select([], [client], [], 1)[1] and sent < 100 * 2**20:
                sent += client.send(bytes(2**16))
        assert sent < 40 * 2**20


def test_a_client_that_trickles_is_cut_off(meter, upstream):
    tap = meter.serve(upstream.url, "--client-timeout=0.5")
    with connect(tap) as client:
        client.sendall(head(1000))
        while not select.select([client], [], [], 0.1)[0]:
            client.send(b" ")
        assert client.recv(1000).startswith(b"HTTP/1.1 408")
    assert pick(tap.call(), "outcome", "cost_usd") == ("rejected", "0") and not upstream.requests


def test_many_streams_are_open_at_once_and_their_prompts_are_freed(tap, upstream):
    release, body = threading.Event(), ask(system="x" * 2**20)
    upstream.reply = Reply([start(), release, ENDING])
    before = resident_bytes(tap)
    responses = [tap.post(body) for _ in range(150)]
    assert all(response.read1() == start() for response in responses)
    assert resident_bytes(tap) - before < 60 * 2**20
    release.set()
    assert all(response.read() == ENDING for response in responses)
    tap.calls(150)


def test_secrets_reach_no_file_or_log(tap, upstream):
    secret = "SECRET-" * 8
    upstream.reply = Reply([start(), delta(secret), ENDING])
    tap.post(ask(system=secret), f"/v1/messages?token={secret}").read()
    upstream.reply = Reply.json({"type": "error", "error": {"type": "authentication_error", "message": secret}}, 401)
    tap.post(key="short-SECRET").read()
    with connect(tap) as client:
        client.sendall(f"POST / HTTP/1.1\r\nx-api-key : {KEY}\r\n\r\n".encode())
        assert b" 400 " in read_all(client)
    tap.calls(2)
    files = [path for path in tap.data_dir.rglob("*") if path.is_file()]
    written = b"".join(map(type(tap.data_dir).read_bytes, files)) + tap.log.encode() + tap.admin("/metrics").read()
    assert b"SECRET" not in written and KEY[:20].encode() not in written
    assert [key["hint"] for key in tap.json("keys", "list")] == ["sk-ant-api03-AbC...wxyz"]
    assert {path.stat().st_mode & 0o077 for path in (tap.data_dir, *files)} == {0}


@pytest.fixture
def tls_upstream(tmp_path):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("localhost").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    server = Upstream(context)
    yield server
    server.close()


def test_the_upstreams_certificate_is_checked(new_meter, tls_upstream, tmp_path):
    trusting = new_meter().serve(tls_upstream.url, SSL_CERT_FILE=tmp_path / "ca.pem")
    large = ask(system="x" * 2**22)
    assert trusting.post(large).read().endswith(STOP) and tls_upstream.requests[0].body == large
    misnamed = new_meter().serve(tls_upstream.url.replace("localhost", "127.0.0.1"), SSL_CERT_FILE=tmp_path / "ca.pem")
    for tap in (new_meter().serve(tls_upstream.url), misnamed):
        status, _, cause = own_error(tap.post())
        assert status == 502 and "CERTIFICATE_VERIFY_FAILED" in cause


def test_https_proxy_is_honoured(new_meter, tls_upstream, tmp_path):
    asked = []

    class Tunnel(socketserver.BaseRequestHandler):
        def handle(self):
            asked.append(self.request.recv(4096).decode())
            with socket.create_connection(("127.0.0.1", tls_upstream.port)) as far:
                self.request.sendall(b"HTTP/1.1 200 Connected\r\n\r\n")
                other = {far: self.request, self.request: far}
                while data := (ready := select.select(other, [], [])[0][0]).recv(2**16):
                    other[ready].sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tunnel) as proxy:
        proxy.daemon_threads = True
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        env = {"SSL_CERT_FILE": tmp_path / "ca.pem", "HTTPS_PROXY": f"http://u:p@127.0.0.1:{proxy.server_address[1]}"}
        for bypass in ("", "localhost"):
            assert new_meter().serve(tls_upstream.url, NO_PROXY=bypass, **env).post().read().endswith(STOP)
        proxy.shutdown()
    [connect_request] = asked
    assert connect_request.startswith(f"CONNECT localhost:{tls_upstream.port} ") and "Basic dTpw" in connect_request


def test_an_nginx_in_front_does_not_hold_a_stream(tap, upstream, tmp_path):
    port, release = free_port(), threading.Event()
    paths = "".join(f"{kind}_temp_path {tmp_path};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    (tmp_path / "nginx.conf").write_text(
        f"daemon off; master_process off; pid {tmp_path}/pid; events {{}} http {{ access_log off; {paths}"
        f"server {{ listen 127.0.0.1:{port}; location / {{ proxy_pass {tap.url}; proxy_http_version 1.1; }} }} }}"
    )
    upstream.reply = Reply([start(), release, ENDING])
    with subprocess.Popen([program("nginx"), "-e", "stderr", "-c", tmp_path / "nginx.conf"]) as nginx:
        try:
            eventually((tmp_path / "pid").exists)
            response = send(f"http://127.0.0.1:{port}", "POST", "/v1/messages", ask())
            assert response.read1() == start()
            release.set()
            assert response.read() == ENDING
        finally:
            nginx.kill()


def test_workers_share_a_port(meter, upstream, database):
    tap = meter.serve(upstream.url, "--workers=3")
    with ThreadPoolExecutor(12) as pool:
        assert all(body.endswith(STOP) for body in pool.map(lambda _: tap.post().read(), range(120)))
    tap.calls(120)
    assert tap.json("report")[0]["cost_usd"] == "1.26"
    lines = tap.admin("/metrics").read().decode().splitlines()
    assert sum(float(line.split()[-1]) for line in lines if line.startswith("meter_requests_total")) == 120
