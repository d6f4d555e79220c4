import json

import anthropic
import pytest

from meter.demo.simulator import Simulator, Storm, steer
from tests.support import eventually
from tests.support.meter import ask, send

HI = [{"role": "user", "content": "Hi"}]
TOOLS = [{"name": "search", "input_schema": {"type": "object"}}]


@pytest.fixture
def seen():
    return []


@pytest.fixture
def simulator(seen):
    return Simulator(on_call=seen.append)


@pytest.fixture
def url(simulator):
    with simulator.running() as url:
        yield url


@pytest.fixture
def messages(url):
    with anthropic.Anthropic(base_url=url, api_key="any", max_retries=0) as client:
        yield client.messages


def streamed(messages, model="claude-haiku-4-5", **options):
    with messages.stream(**{"model": model, "max_tokens": 2000, "messages": HI, **options}) as stream:
        return stream.get_final_message()


def test_the_sdk_reads_thinking_and_a_tool_call_and_the_callback_tells_the_same(messages, seen):
    thinking = {"type": "enabled", "budget_tokens": 1024}
    message = streamed(messages, tools=TOOLS, thinking=thinking, extra_headers=steer(output_tokens=300) | {"x-n": "7"})
    assert [block.type for block in message.content] == ["thinking", "text", "tool_use"]
    assert message.content[0].signature and message.content[2].input["query"]
    assert (message.model, message.stop_reason) == ("claude-haiku-4-5-20251001", "tool_use")
    (truth,) = eventually(lambda: seen)
    assert (truth.message_id, truth.ending, truth.headers["X-N"]) == (message.id, "complete", "7")
    assert truth.usage == message.usage.to_dict(exclude_none=True) and truth.usage["output_tokens"] == 300


def test_a_marked_prefix_is_written_once_and_then_read(messages):
    system = [{"type": "text", "text": "rule " * 2000, "cache_control": {"type": "ephemeral", "ttl": "1h"}}]
    prompt = {"model": "claude-sonnet-4-6", "system": system, "messages": HI}
    first, second = (messages.create(max_tokens=5, **prompt) for _ in range(2))
    written = first.usage.cache_creation.ephemeral_1h_input_tokens
    assert (first.usage.cache_read_input_tokens, second.usage.cache_creation_input_tokens) == (0, 0)
    assert second.usage.cache_read_input_tokens == written > 2000
    assert messages.count_tokens(**prompt).input_tokens == written + first.usage.input_tokens
    assert (first.stop_reason, first.usage.output_tokens) == ("max_tokens", 5) and first.id != second.id


@pytest.mark.parametrize(("fault", "status"), [("overload", 529), ("overload_in_stream", 200)])
def test_a_storm_hits_its_model_by_any_name(simulator, messages, fault, status):
    simulator.storm = Storm(fault=fault, model="claude-haiku-4-5-20251001")
    with pytest.raises(anthropic.APIStatusError, match="overloaded_error") as raised:
        streamed(messages)
    assert raised.value.status_code == status
    assert streamed(messages, "claude-sonnet-4-6").stop_reason == "end_turn"


def test_the_callback_tells_who_broke_off(url, seen):
    for steering in (steer(fault="cut"), steer(write_seconds=600)):
        seen.clear()
        with send(url, "POST", "/v1/messages", ask(), {"x-api-key": "any", **steering}) as reply:
            assert reply.readline() == b"event: message_start\n"
            assert reply.headers["anthropic-ratelimit-requests-limit"] == "4000"
            if "cut" in str(steering):
                eventually(lambda: seen)
        assert eventually(lambda: seen)[0].ending == ("cut" if "cut" in str(steering) else "client_left")


def test_a_seed_fixes_the_replies():
    def first_reply(seed):
        with Simulator(seed).running() as url:
            return send(url, "POST", "/v1/messages", ask(), {"x-api-key": "any"}).read()

    assert first_reply(1) == first_reply(1) != first_reply(2)


@pytest.mark.parametrize(
    ("body", "key", "error"),
    [(b"{", "k", "invalid_request_error"), (ask(), None, "authentication_error"), (ask("x"), "k", "not_found_error")],
)
def test_bad_requests_are_refused_as_the_api_refuses_them(url, body, key, error):
    assert json.load(send(url, "POST", "/v1/messages", body, {"x-api-key": key}))["error"]["type"] == error
