"""Real replies of the API, replayed over sockets."""

import json
from decimal import Decimal

import pytest

from tests.support import outside_data
from tests.support.meter import ask
from tests.support.upstream import Reply


def expected_tokens(usage):
    entries = usage.get("iterations") or [usage]

    def total(count):
        return sum(count(entry) or 0 for entry in entries)

    for_hour = total(lambda entry: entry.get("cache_creation", {}).get("ephemeral_1h_input_tokens"))
    return {
        "input_tokens": total(lambda entry: entry.get("input_tokens")),
        "output_tokens": total(lambda entry: entry.get("output_tokens")),
        "cache_read_tokens": total(lambda entry: entry.get("cache_read_input_tokens")),
        "cache_write_5m_tokens": total(lambda entry: entry.get("cache_creation_input_tokens")) - for_hour,
        "cache_write_1h_tokens": for_hour,
        "web_search_requests": usage.get("server_tool_use", {}).get("web_search_requests", 0),
    }


@pytest.mark.parametrize("packed", [False, True], ids=["plain", "gzip"])
def test_every_recording_arrives_whole_and_is_counted(tap, upstream, database, packed):
    folder = outside_data("recordings")
    recordings = [json.loads(line) for line in (folder / "index.jsonl").read_text().splitlines()]
    ids = []
    for number, recording in enumerate(recordings):
        body, size = (folder / f"{recording['name']}.body").read_bytes(), 61 + 37 * number
        chunks = [body[at : at + size] for at in range(0, len(body), size)]
        framing = "chunked" if recording["stream"] else "length"
        upstream.reply = Reply(chunks, recording["status"], recording["content_type"], gzip=packed, framing=framing)
        path = recording["endpoint"].format(id=f"msgbatch_{number}")
        request = ask(recording["request_model"], recording["stream"])
        response = tap.get(path) if path.endswith("results") else tap.post(request, path)
        assert (response.status, response.read()) == (recording["status"], upstream.requests[-1].sent)
        ids.append(response.getheader("x-meter-id"))

    results = [result for found in recordings if isinstance(found["expected"], list) for result in found["expected"]]
    calls = tap.calls(len(recordings) + len(results))
    by_id = {call["id"]: call for call in calls} | {call["message_id"]: call for call in calls if call["batch_id"]}
    cases = [(by_id[result["message_id"]], result) for result in results]
    for id, recording in zip(ids, recordings, strict=True):
        if recording["endpoint"] == "/v1/messages":
            cases.append((by_id[id], recording["expected"]))
        else:
            assert (by_id[id]["cost_usd"], by_id[id]["input_tokens"]) == ("0", 0)
    assert len(cases) > 190
    for call, expected in cases:
        wanted = {name: expected[name] for name in ("message_id", "model", "stop_reason", "error_type")}
        wanted |= expected_tokens(expected["usage"] or {})
        wanted |= {"outcome": "error" if expected["error_type"] else "complete", "usage_basis": "reported"}
        assert {name: call[name] for name in wanted} == wanted
    [row] = tap.json("report", "--by=key", "--since=1d")
    assert Decimal(row["cost_usd"]) == sum(Decimal(call["cost_usd"]) for call in calls) > 0
