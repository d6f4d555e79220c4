"""The official SDKs, through meter."""

import json

import anthropic
import openai
import pytest

from tests.support.meter import KEY
from tests.support.upstream import MODEL, STOP, Reply, answer, block, delta, error, event, start, totals

QUESTION = [{"role": "user", "content": "Weather in Oslo?"}]
USAGE = {
    "prompt_tokens": 1000,
    "completion_tokens": 20,
    "total_tokens": 1020,
    "prompt_tokens_details": {"cached_tokens": 900, "cache_write_tokens": 60},
}
EXACT_COST = "0.000915"


def chat_event(**fields):
    head = {"id": "gen-1", "object": "chat.completion.chunk", "created": 1, "model": "anthropic/claude-sonnet-4.6"}
    return f"data: {json.dumps(head | fields)}\n\n".encode()


def said(finish_reason=None, **delta):
    return chat_event(choices=[{"index": 0, "delta": delta, "finish_reason": finish_reason}])


def chat_relay(request):
    asked = json.loads(request.body)
    if not asked.get("stream"):
        choice = {"index": 0, "message": {"role": "assistant", "content": "Cold."}, "finish_reason": "length"}
        return Reply.json(chat_event(choices=[choice], usage=USAGE).removeprefix(b"data: "))
    call = {"index": 0, "id": "c", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
    script = [
        b": waiting\n\n",
        said(reasoning="Hm."),
        said(content="Cold."),
        said(tool_calls=[call]),
        said("tool_calls"),
    ]
    script += [chat_event(choices=[], usage=USAGE)] * (asked.get("stream_options") == {"include_usage": True})
    return Reply([*script, b"data: [DONE]\n\n"], gzip=True)


def chat(tap, key=KEY, **options):
    client = openai.OpenAI(base_url=f"{tap.url}/v1", api_key=key, max_retries=0)
    return client.chat.completions.create(model="anthropic/claude-sonnet-4.6", messages=QUESTION, **options)


def test_a_thinking_and_tool_use_round_trip(tap, upstream):
    thinking = [block("thinking", signature=""), delta("Ask the tool.", "thinking"), delta("c2ln", "signature")]
    tool = [block("tool_use", 1, id="toolu_1", name="weather", input={}), delta('{"city":', "input_json", 1)]
    tool.append(delta('"Oslo"}', "input_json", 1))
    stops = [event("content_block_stop", index=index) for index in range(2)]
    upstream.reply = Reply([start(), *thinking, stops[0], *tool, stops[1], totals("tool_use"), STOP], gzip=True)
    client = anthropic.Anthropic(base_url=tap.url, api_key=KEY, max_retries=0)
    with client.messages.stream(model=MODEL, max_tokens=2000, messages=QUESTION) as stream:
        first = stream.get_final_message()
    assert first.content[1].input == {"city": "Oslo"}

    upstream.reply = Reply(answer(id="msg_2", cache_read_input_tokens=1000))
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "toolu_1", "content": "-3"}]}
    turns = [*QUESTION, {"role": "assistant", "content": first.content}, result]
    with client.messages.stream(model=MODEL, max_tokens=2000, messages=turns) as stream:
        assert stream.get_final_text() == "Hello"
    assert json.loads(upstream.requests[1].body)["messages"][1]["content"][0]["signature"] == "c2ln"
    calls = tap.calls(2)
    assert [(call["stop_reason"], call["cost_usd"]) for call in calls] == [
        ("tool_use", "0.0105"),
        ("end_turn", "0.0108"),
    ]
    assert calls[0]["ttft_ms"] is not None and calls[0]["first_text_ms"] is None


def test_the_sdk_sees_an_overload_inside_a_stream(tap, upstream):
    upstream.reply = Reply([start(), error()])
    client = anthropic.Anthropic(base_url=tap.url, api_key=KEY, max_retries=0)
    with pytest.raises(anthropic.APIStatusError, match="Overloaded"):
        list(client.messages.create(model=MODEL, max_tokens=9, messages=QUESTION, stream=True))
    assert tap.call()["outcome"] == "error"


def test_chat_completions_are_billed_exactly_or_estimated(tap, upstream):
    upstream.reply = chat_relay
    assert list(chat(tap, stream=True, stream_options={"include_usage": True}))[-1].usage.prompt_tokens == 1000
    assert chat(tap).choices[0].message.content == "Cold."
    assert len(list(chat(tap, stream=True))) == 4 and b"stream_options" not in upstream.requests[-1].body
    upstream.reply = Reply([said(content="Co"), chat_event(error={"code": 529, "message": "Overloaded"})])
    with pytest.raises(openai.APIError):
        list(chat(tap, stream=True))
    streamed, whole, estimated, overloaded = tap.calls(4)
    for call, reason in ((streamed, "tool_calls"), (whole, "length")):
        assert (call["cost_usd"], call["stop_reason"], call["usage_basis"]) == (EXACT_COST, reason, "reported")
        assert (call["input_tokens"], call["cache_read_tokens"], call["cache_write_5m_tokens"]) == (40, 900, 60)
    assert (estimated["usage_basis"], estimated["outcome"], estimated["output_tokens"]) == ("estimated", "complete", 48)
    assert estimated["input_tokens"] > 20 and float(estimated["cost_usd"]) > 0
    assert (overloaded["outcome"], overloaded["error_type"]) == ("error", "overloaded_error")


def test_a_tenant_cannot_leave_usage_out(meter, upstream):
    key = meter.run("keys", "create", "tenant").stdout.strip()
    tap, upstream.reply = meter.serve(upstream.url, METER_UPSTREAM_KEY="sk-real"), chat_relay
    for options in ({}, {"stream_options": {"include_usage": False}}):
        assert all(chunk.choices for chunk in chat(tap, key, stream=True, **options))
    assert not list(chat(tap, key, stream=True, stream_options={"include_usage": True}))[-1].choices
    assert {(call["cost_usd"], call["usage_basis"]) for call in tap.calls(3)} == {(EXACT_COST, "reported")}
    assert upstream.requests[0].header("authorization") == "Bearer sk-real"
    assert json.loads(upstream.requests[0].body)["messages"] == QUESTION
