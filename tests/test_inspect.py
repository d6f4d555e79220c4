import json
import re

import anthropic
import openai
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from meter.cli import main
from meter.inspect.saved import MAX_FILE_BYTES, explain
from tests.support import outside_data
from tests.support.upstream import (
    ENDING,
    MODEL,
    PING,
    STOP,
    Reply,
    answer,
    block,
    delta,
    error,
    event,
    message,
    start,
    totals,
)

HI = [{"role": "user", "content": "Hi"}]
DONE = b"data: [DONE]\n\n"


def stop(index, **fields):
    return event("content_block_stop", index=index, **fields)


THINKING = block("thinking") + delta("Look it ", "thinking") + delta("up.", "thinking")
SIGNATURE = event("content_block_delta", index=0, delta={"type": "signature_delta", "signature": "c2ln"})
TOOL = block("tool_use", 2, id="toolu_1", name="weather", input={}) + delta('{"city": "Zü', "input_json", 2)
WHOLE = b"".join(
    [
        *(start(cache_read_input_tokens=2000), PING, THINKING, SIGNATURE, stop(0)),
        *(block("text", 1), delta("One ", index=1), delta("moment ☔", index=1), stop(1)),
        *(TOOL, delta('rich"}', "input_json", 2), stop(2), totals("tool_use"), STOP),
    ]
)
HEAD = b"HTTP/1.1 100 Continue\r\n\r\nHTTP/2 200 \r\ncontent-type: text/event-stream\r\nRequest-Id: req_7\r\n\r\n"


def chunk(finish_reason=None, usage=None, **said):
    choices = [] if usage else [{"index": 0, "delta": said, "finish_reason": finish_reason}]
    fields = {"id": "c1", "object": "chat.completion.chunk", "created": 1, "model": "anthropic/claude-sonnet-4.6"}
    return f"data: {json.dumps(fields | {'choices': choices, 'usage': usage})}\n\n".encode()


def call(arguments, **fields):
    return chunk(tool_calls=[{"index": 0, "function": {"arguments": arguments, **fields.pop("named", {})}, **fields}])


CHAT_OPENING = chunk(role="assistant", reasoning="Hm.") + chunk(content="One ") + chunk(content="moment")
CHAT_CALL = call('{"city":', id="call_1", type="function", named={"name": "weather"})
CHAT_USAGE = {"prompt_tokens": 3000, "completion_tokens": 500, "prompt_tokens_details": {"cached_tokens": 2000}}
CHAT = CHAT_OPENING + CHAT_CALL + call('"Bern"}') + chunk("tool_calls") + chunk(usage=CHAT_USAGE) + DONE


def inspect(saved, *options):
    return CliRunner().invoke(main, ["inspect", "-", *options], saved, {"METER_PRICES": None}, catch_exceptions=False)


def assembled(saved):
    return json.loads(inspect(saved, "--format=json").stdout)


def without_nulls(value):
    if isinstance(value, dict):
        return {name: without_nulls(item) for name, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


@pytest.fixture
def read_by_sdk(upstream):
    def read(saved):
        upstream.reply = Reply([saved + b"\n\n"])
        with client.beta.messages.stream(model=MODEL, max_tokens=9, messages=HI) as stream:
            return without_nulls(stream.get_final_message().to_dict(mode="json", warnings=False))

    with anthropic.Anthropic(base_url=upstream.url, api_key="any") as client:
        yield read


def test_every_recorded_stream_comes_out_as_the_sdk_has_it(read_by_sdk):
    recordings = sorted(outside_data("recordings").glob("*-sse-*.body"))
    assert recordings
    for recording in recordings:
        saved = recording.read_bytes()
        assert without_nulls(assembled(saved)) == read_by_sdk(saved), recording.name
        assert "Charge, at" in inspect(saved).stdout, recording.name
        assert all("max_tokens" in cause for cause in explain(saved)[1].problems.values()), recording.name


def test_a_stream_comes_out_as_the_sdk_has_it(read_by_sdk):
    assert without_nulls(assembled(WHOLE)) == read_by_sdk(WHOLE)
    assert assembled(WHOLE)["content"][2]["input"] == {"city": "Zürich"}


def test_a_tool_call_that_was_cut_keeps_the_values_that_were_whole(read_by_sdk):
    tool = block("tool_use", id="toolu_1", name="weather", input={}) + delta('{"days": 2, "city": "Be', "input_json")
    saved = start() + tool + totals("max_tokens") + STOP
    assert without_nulls(assembled(saved)) == read_by_sdk(saved)
    assert assembled(saved)["content"][0]["input"] == {"days": 2}


def test_a_fallback_replaces_the_block_that_it_cut_short(read_by_sdk):
    handover = {"from": {"model": MODEL}, "to": {"model": "claude-opus-4-8"}}
    saved = start() + THINKING + stop(0, incomplete=True) + block("fallback", **handover) + ENDING
    expected = read_by_sdk(saved)
    del expected["incomplete_content"]
    assert without_nulls(assembled(saved)) == expected and expected["model"] == "claude-opus-4-8"


def test_the_explanation_has_events_blocks_usage_and_charge():
    told = inspect(HEAD + WHOLE)
    text = " ".join(told.stdout.split())
    assert told.exit_code == 0
    for part in (
        "status HTTP/2 200 request_id req_7",
        "stop_reason tool_use",
        "4-5 content_block_delta [0] thinking_delta x2",
        "[0] thinking (signed) Look it up. [1] text One moment ☔",
        '[2] tool_use (weather, toolu_1) {"city":"Zürich"}',
        "event 1 event 16 final",
        "output_tokens 1 500 500",
        "total $0.0111",
    ):
        assert part in text


def test_a_chat_stream_comes_out_as_the_openai_sdk_has_it(upstream):
    upstream.reply = Reply([CHAT])
    client = openai.OpenAI(base_url=upstream.url, api_key="any")
    with client, client.chat.completions.stream(model=MODEL, messages=HI) as stream:
        expected = without_nulls(stream.get_final_completion().to_dict())
    del expected["choices"][0]["message"]["tool_calls"][0]["index"]
    assert without_nulls(assembled(CHAT)) == expected
    told = inspect(CHAT)
    assert told.exit_code == 0 and "$0.0111" in told.stdout and "chunk: content x2" in told.stdout


@pytest.mark.parametrize("saved", [WHOLE, CHAT])
def test_a_json_reply_is_given_back_and_charged_like_its_stream(saved):
    whole = json.dumps(assembled(saved), indent=2).encode()
    assert assembled(HEAD + whole) == assembled(saved)
    assert "$0.0111" in inspect(whole).stdout


@pytest.mark.parametrize(
    ("saved", "problem", "cause"),
    [
        (WHOLE.removesuffix(STOP), "no message_stop", "connection was cut"),
        (WHOLE[: WHOLE.index("☔".encode()) + 1], "event 10 is the first that cannot be read", "cut off"),
        (WHOLE[WHOLE.index(PING) :], "no message_start", "beginning"),
        (start() + delta("Hi", index=3) + totals() + STOP, "block 3, which was never started", "dropped"),
        (start() + TOOL + stop(2) + totals("max_tokens") + STOP, "block 2 does not parse", "max_tokens"),
        (WHOLE.replace(SIGNATURE, b""), "thinking block 0 is not signed", "signature_delta"),
        (WHOLE.replace(stop(1), b""), "block 1 has no content_block_stop", "dropped"),
        (start() + THINKING + delta("Hi") + ENDING, "block 0 is thinking, but got a text_delta", "indexes"),
        (start() + error(), "inside the stream: overloaded_error", "too busy"),
        (WHOLE.replace(STOP, DONE), "[DONE] came where", "OpenAI"),
        (WHOLE + DONE, "[DONE] came where", "OpenAI"),
        (WHOLE.replace(b"event: ping\n", b""), "no `event:` line", "relay"),
        (start() + block() + delta("Hi").replace(b"data:", b"> data:") + ENDING, "not part of any event", "prefix"),
        (WHOLE + WHOLE, "events after the end", "several replies"),
        (b'{"type":"error","error":{"type":"authentication_error"}}', "reply is an error", "key"),
        (CHAT_OPENING, "no finish reason", "connection was cut"),
        (CHAT_OPENING + chunk("stop") + DONE, "no usage", "include_usage"),
        (CHAT_CALL + chunk("length") + DONE, "call_1 does not parse", "max_tokens"),
        (CHAT_OPENING + b'data: {"error":{"code":529,"message":"busy"}}\n\n', "overloaded_error: busy", "too busy"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_wrong_is_named_with_its_cause(saved, problem, cause):
    assert any(problem in what and cause in why for what, why in explain(saved)[1].problems.items())
    table, as_json = inspect(saved), inspect(saved, "--format=json")
    assert table.exit_code == as_json.exit_code == 1
    assert problem in table.stdout and problem in as_json.stderr


def test_a_charge_that_is_not_exact_says_so():
    assert "Estimated charge" in inspect(start() + block() + delta("Hello")).stdout
    assert "charge is unknown" in inspect(CHAT_OPENING + chunk("stop") + DONE).stdout
    assert "unpriced" in inspect(b"".join(answer("claude-next"))).stdout


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("saved", [HEAD + WHOLE, CHAT, json.dumps(message(), indent=2).encode()], ids="ABC")
def test_a_file_saved_on_windows_reads_the_same(saved, encoding):
    assert inspect("\r\n".join(saved.decode().splitlines()).encode(encoding)).stdout == inspect(saved).stdout != ""


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (b"", "no body"),
        (b"HTTP/1.1 502 Bad Gateway\r\n\r\n<html>", "502 Bad Gateway"),
        (b"\x1f\x8b\x08\x01\x01", "--compressed"),
        (b'{"model": "x", "messages": []}', "not a message"),
        (b'{"content": [', "truncated"),
        (b'{"content":' + b"[" * 1_000_000, "nested too deeply"),
        (b" " * (MAX_FILE_BYTES + 1), "over the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_a_reply_gets_one_line(saved, cause):
    told = inspect(saved)
    assert told.exit_code == 1 and cause in told.stderr and told.stderr.count("\n") == 1


def test_no_escape_code_reaches_the_terminal():
    code = "\x1b]0;title\x07"
    saved = start(code, **{code: code}) + block(code) + block("text", 1) + delta(code, index=1) + error(code)
    assert "\x1b" not in (shown := inspect(saved).stdout) and shown.count("]0;title") >= 6


def test_wide_spaces_and_joiners_in_an_answer_are_shown_as_they_are():
    text = "Oui\u00a0! \U0001f469\u200d\U0001f52c\tはい\u3000"
    assert text in inspect(start() + block() + delta(text) + ENDING).stdout


@given(st.data())
def test_any_field_may_hold_any_value(data):
    lines = data.draw(st.sampled_from([WHOLE, CHAT])).split(b"\n")
    number = data.draw(st.sampled_from([n for n, line in enumerate(lines) if line.startswith(b"data: {")]))
    holder = fields = json.loads(lines[number][6:])
    while True:
        name = data.draw(st.sampled_from(list(holder) if isinstance(holder, dict) else range(len(holder))))
        if not (holder[name] and isinstance(holder[name], dict | list) and data.draw(st.booleans())):
            break
        holder = holder[name]
    holder[name] = data.draw(st.sampled_from([None, -1, 1.5, 10**30, "x", [], [[]], {}, {"a": [1]}, True]))
    lines[number] = b"data: " + json.dumps(fields).encode()
    told = inspect(b"\n".join(lines))
    assert ("Problems" if told.exit_code else "Nothing is wrong") in told.stdout


CHAT_ENDING = chunk("stop") + chunk(usage=CHAT_USAGE) + DONE


def test_a_chats_signed_thinking_is_kept_for_the_next_turn():
    pieces = [{"text": "H"}, {"text": "m."}, {"signature": "SIG"}, {"text": "Next"}]
    stream = b"".join(chunk(reasoning_details=[{"type": "reasoning.text", "index": 0, **piece}]) for piece in pieces)
    thoughts = assembled(stream + CHAT_ENDING)["choices"][0]["message"]["reasoning_details"]
    assert [(thought["text"], thought.get("signature")) for thought in thoughts] == [("Hm.", "SIG"), ("Next", None)]


def test_tool_calls_with_no_index_are_told_apart_by_id():
    pieces = [("a", '{"x":'), (None, "1}"), ("b", '{"y":1}')]
    stream = b"".join(chunk(tool_calls=[{"id": id, "function": {"arguments": text}}]) for id, text in pieces)
    calls = assembled(stream + CHAT_ENDING)["choices"][0]["message"]["tool_calls"]
    assert [(call["id"], call["function"]["arguments"]) for call in calls] == [("a", '{"x":1}'), ("b", '{"y":1}')]


@pytest.mark.parametrize(
    ("saved", "problem"),
    [
        (b'data: {"error": {"message": "Overloaded", "code": 529}}\n\n' + DONE, "overloaded_error: Overloaded"),
        (CHAT_OPENING + chunk("error") + chunk(usage=CHAT_USAGE) + DONE, "api_error"),
        (CHAT_OPENING + chunk("stop") + chunk(usage={"prompt_tokens": "many"}) + DONE, "no usage that can be read"),
        (re.sub(rb"event: message_delta\n.*\n\n", b"", WHOLE), "final count never came"),
        (CHAT.replace(b"data: {", b"event: message\ndata: {"), None),
        (chunk(content="\ud83d") + CHAT_ENDING, None),
    ],
    ids=range(6),
)
def test_the_verdict_is_the_taps(saved, problem):
    problems = list(explain(saved)[1].problems)
    assert [problem in found for found in problems] == [True] if problem else not problems


def test_json_holds_no_raw_control_character():
    printed = inspect(chunk(content="\x9b2J\u202e") + CHAT_ENDING, "--format=json").stdout
    assert printed.isascii() and json.loads(printed)["choices"][0]["message"]["content"] == "\x9b2J\u202e"


def test_a_terminal_without_unicode_gets_a_table_all_the_same():
    assert "total" in CliRunner(charset="latin-1").invoke(main, ["inspect", "-"], CHAT, catch_exceptions=False).stdout


@pytest.mark.parametrize("format", ["table", "json"])
def test_nesting_that_the_decoder_takes_gives_no_traceback(format):
    deep = chunk(usage={"prompt_tokens": "HERE"}, content="x").replace(b'"HERE"', b"[" * 5000 + b"]" * 5000)
    told = inspect(deep + CHAT, f"--format={format}")
    assert told.exit_code == 1 and "event 1 is the first that cannot be read" in told.output
