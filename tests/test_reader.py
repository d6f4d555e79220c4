import gzip
import json
import re
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from meter.wire import reader as limits
from meter.wire.batch import ResultsReader, point_results_at
from meter.wire.chat import ChatReader
from meter.wire.inflate import Inflater, narrow_accept_encoding
from meter.wire.messages import MessagesReader
from meter.wire.reader import UNREADABLE
from meter.wire.request import prompt_bytes, read_ask
from meter.wire.sse import Framer
from meter.wire.usage import Tokens, estimate_tokens, work_of
from tests.support.upstream import ENDING, PING, STOP, answer, block, delta, error, event, message, start, totals

FACTS = ("message_id", "model", "stop_reason", "error_type", "started", "ended", "has_content", "has_text")


def feed(chunks, dialect=MessagesReader, stream=True):
    reader = dialect(stream)
    for chunk in chunks:
        reader.feed(chunk)
    reader.finish()
    return reader


def facts(reader):
    return [getattr(reader, name) for name in FACTS], reader.usage()


def read(*events, dialect=MessagesReader):
    """Also checks that the facts are the same whole, by event, by byte, and with each kind of line end."""
    stream = b"".join(events)
    reader = feed(events, dialect)
    for spelt in (stream, stream.replace(b"\n", b"\r\n"), stream.replace(b"\n", b"\r"), b"\xef\xbb\xbf" + stream):
        assert facts(feed([spelt], dialect)) == facts(reader)
        assert facts(feed([spelt[at : at + 1] for at in range(len(spelt))], dialect)) == facts(reader)
    return reader


def tokens(reader):
    [attempt] = work_of(reader.usage(), reader.model, None).attempts
    return attempt.tokens


def cut(data, places):
    edges = [0, *sorted(place % (len(data) + 1) for place in places), len(data)]
    return [data[edges[index] : edges[index + 1]] for index in range(len(edges) - 1)]


def chunk(delta=None, finish_reason=None, **fields):
    choices = [] if delta is None else [{"index": 0, "delta": delta, "finish_reason": finish_reason}]
    return f"data: {json.dumps({'id': 'gen-1', 'model': 'gpt-x', 'choices': choices, **fields})}\n\n".encode()


def test_a_whole_stream():
    reader = read(*answer())
    assert (reader.message_id, reader.model, reader.stop_reason) == ("msg_1", "claude-sonnet-4-6", "end_turn")
    assert tokens(reader) == Tokens(1000, 0, 0, 0, 500)
    assert reader.ended and not reader.usage().is_estimated


def test_counts_replace_and_are_never_summed():
    counts = {"input_tokens": 9, "cache_read_input_tokens": 1}
    assert tokens(read(start(**counts), totals(**counts), totals(output_tokens=7), STOP)) == Tokens(9, 1, 0, 0, 7)


def test_null_keeps_a_count_and_zero_replaces_it():
    later = totals(input_tokens=None, cache_read_input_tokens=0)
    assert tokens(read(start(input_tokens=60385, cache_read_input_tokens=55096), later, STOP))[:2] == (60385, 0)


@pytest.mark.parametrize(("written", "split"), [(184_457, (152_967, 31_490)), (100, (0, 100))])
def test_the_cache_split_follows_the_final_total(written, split):
    kinds = {"ephemeral_5m_input_tokens": 0, "ephemeral_1h_input_tokens": 31_490}
    opening = start(cache_creation_input_tokens=31_490, cache_creation=kinds)
    assert tokens(read(opening, totals(cache_creation_input_tokens=written), STOP))[2:4] == split


def test_a_message_that_is_whole_at_its_start():
    reader = read(start(stop_reason="tool_use", input_tokens=0, output_tokens=0), STOP)
    assert reader.stop_reason == "tool_use" and not reader.usage().is_estimated


def test_unknown_things_pass():
    odd = [PING, b": comment\n\n", event("novelty", x=[1]), block("hologram"), delta("x", "sparkle"), b"id: 4\n\n"]
    reader = read(start(novel_count=3), *odd, totals("new_reason"), STOP)
    assert (reader.stop_reason, reader.reported["novel_count"], tokens(reader).output) == ("new_reason", 3, 500)


def test_the_standard_spellings_of_an_event():
    spread = b'event:message_delta\ndata:{"usage":\n: between\ndata: {"output_tokens":7}}\n\n\n\n'
    nameless = b'data: {"type":"message_stop"}\n\n'
    reader = read(start(), spread, nameless)
    assert tokens(reader).output == 7 and reader.ended


def test_a_whole_last_event_counts_without_its_blank_line():
    assert read(start(), totals(), STOP.rstrip()).ended
    assert not read(start(), totals(), STOP[:-5]).ended


@pytest.mark.parametrize(
    ("model", "events", "output"),
    [
        ("claude-sonnet-4-6", [delta("x" * 1024)] * 2, 512),
        ("claude-opus-4-7", [delta("x" * 290)], 100),
        ("claude-sonnet-5-6", [delta("x" * 290, "thinking"), delta("s" * 500, "signature")], 100),
        ("claude-sonnet-4-6", [delta('é\n"' * 10)], 10),
        ("claude-sonnet-4-6", [block("tool_use", name="f"), delta("1" * 40, "input_json")], 55),
        ("claude-sonnet-4-6", [], 1),
        ("claude-sonnet-4-6", [delta("x" * 400), totals(None, output_tokens=90), delta("x" * 40)], 100),
    ],
)
def test_output_is_estimated_where_the_final_count_never_came(model, events, output):
    reader = read(start(model), *events)
    assert reader.usage().is_estimated and tokens(reader).output == output


def test_thinking_is_content_but_not_text():
    reader = read(start(), block("thinking"))
    assert not reader.has_content
    reader = read(start(), block("thinking"), delta("hm", "thinking"))
    assert reader.has_content and not reader.has_text


def test_an_error_keeps_the_usage_so_far():
    reader = read(start(), error())
    assert reader.error_type == "overloaded_error" and tokens(reader).input == 1000
    assert read(start(), b"event: error\ndata: not json\n\n").error_type == "api_error"


def test_a_fallback_changes_the_model_and_names_its_cause():
    handover = block("fallback", to={"model": "claude-opus-4-8"}, trigger={"type": "refusal", "category": "bio"})
    reader = read(start("claude-fable-5-2"), handover, block(index=1), ENDING)
    assert (reader.model, reader.usage().handover_categories) == ("claude-opus-4-8", ("bio",))


def test_a_refusal_is_before_output_only_without_content():
    refusal = event("message_delta", delta={"stop_reason": "refusal", "stop_details": {"category": "cyber"}})
    early, late = read(start(), refusal, STOP).usage(), read(start(), block(), refusal, STOP).usage()
    assert (early.refused_before_output, early.refusal_category, late.refused_before_output) == (True, "cyber", False)


def test_a_json_reply():
    body = json.dumps(message(content=[{"type": "text", "text": "é"}], stop_reason="end_turn", output_tokens=5))
    reader = feed([bytes([byte]) for byte in body.encode()], stream=False)
    assert tokens(reader) == Tokens(1000, 0, 0, 0, 5) and not reader.usage().is_estimated


@pytest.mark.parametrize("count", [-1, "many", 1.5, 10**30, [1], True])
def test_counts_that_make_no_sense_are_unknown(count):
    assert work_of(read(start(input_tokens=count), ENDING).usage(), "m", None) is None


def test_names_are_made_storable():
    reader = read(start("a\0b" + "c" * 300), ENDING)
    assert reader.model == "a\ufffdb" + "c" * 253


def test_an_event_past_the_limit_is_skipped_in_flat_memory():
    framer = Framer(limit=100)
    assert framer.feed(b"data: ") == []
    for _ in range(1000):
        assert framer.feed(b"x" * 50) == [] and len(framer._pending) <= 101
    assert framer.feed(b"\n\ndata: next\n\n") == [(b"", b"next")] and framer.skipped == 1


def test_limits_on_a_reply(monkeypatch):
    monkeypatch.setattr(limits, "MAX_JSON_BYTES", 100)
    monkeypatch.setattr(limits, "MAX_EVENTS", 10)
    with pytest.raises(ValueError, match="too large"):
        feed([b" " * 60] * 2, stream=False)
    with pytest.raises(ValueError, match="too many events"):
        feed([PING * 11])


def test_usage_cannot_grow_without_bound():
    reader = feed([start(), *(totals(**{f"field{number}": "x" * 100_000}) for number in range(9))])
    assert len(json.dumps(reader.reported)) < 300_000
    nested = json.loads("[" * 200 + "]" * 200)
    assert feed([start(deep=nested)]).reported is None


def reference_events(stream):
    """The standard's algorithm, line by line."""
    events, name, data = [], b"", []
    for line in [*re.split(rb"\r\n|\r|\n", stream.removeprefix(b"\xef\xbb\xbf")), b""]:
        field, _, value = line.partition(b":")
        if not line:
            events += [(name, b"\n".join(data))] * bool(data)
            name, data = b"", []
        elif field == b"event":
            name = value.removeprefix(b" ")
        elif field == b"data":
            data.append(value.removeprefix(b" "))
    return events


PIECES = [b"\n", b"\n\n", b"\r", b"\r\n", b"data", b"event", b":", b": ", b" ", b"x", b"\xef\xbb\xbf", b"data: y"]
PLACES = st.lists(st.integers(0, 10_000), max_size=20)


@given(st.lists(st.sampled_from(PIECES), max_size=40).map(b"".join), PLACES, st.sampled_from([8, 10_000]))
def test_framing_follows_the_standard_however_it_is_cut(stream, places, limit):
    def framed(chunks):
        framer = Framer(limit)
        return [found for piece in chunks for found in framer.feed(piece)] + framer.finish()

    assert framed(cut(stream, places)) == framed([stream])
    assert limit < len(stream) or framed([stream]) == reference_events(stream)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=5) | st.sampled_from(["text", "fallback", "refusal"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(
                "type message usage delta content content_block input_tokens output_tokens iterations model error to "  # noqa: SIM905
                "stop_reason stop_details text choices prompt_tokens completion_tokens code tool_calls function".split()
            ),
            inner,
            max_size=5,
        )
    ),
)
EVENTS = st.one_of(
    st.sampled_from([*answer(), error(), delta("é", "thinking"), chunk({"content": "hi"}), b"data: [DONE]\n\n"]),
    st.builds(
        lambda name, value: f"event: {name}\ndata: {json.dumps(value)}\n\n".encode(),
        st.sampled_from(["message_start", "message_delta", "content_block_start", "content_block_delta", "error"]),
        JSON,
    ),
    st.text(max_size=8).map(delta),
    st.binary(max_size=10),
)


@given(st.lists(EVENTS, max_size=10), PLACES, st.sampled_from([MessagesReader, ChatReader]))
def test_any_stream_gives_the_same_facts_however_it_is_cut(events, places, dialect):
    reader = feed(events, dialect)
    assert facts(feed(cut(b"".join(events), places), dialect)) == facts(reader)
    work = reader.usage() and work_of(reader.usage(), reader.model, None)
    assert not work or all(count >= 0 for attempt in work.attempts for count in attempt.tokens)


@given(JSON, st.sampled_from([MessagesReader, ChatReader]))
def test_any_json_is_read_or_called_unreadable(value, dialect):
    body = json.dumps(value).encode()
    assert read_ask(body).size == len(body)
    try:
        assert feed([body], dialect, stream=False).ended
    except UNREADABLE as refusal:
        assert str(refusal)


def test_chat_takes_cached_tokens_out_of_the_prompt():
    details = {"cached_tokens": 900, "cache_write_tokens": 60}
    usage = chunk(usage={"prompt_tokens": 1000, "completion_tokens": 20, "prompt_tokens_details": details})
    events = [chunk({"content": "Hi"}, usage=None), chunk({}, "stop"), usage, b"data: [DONE]\n\n"]
    reader = read(*events, dialect=ChatReader)
    assert tokens(reader) == Tokens(40, 900, 60, 0, 20)
    assert (reader.message_id, reader.stop_reason, reader.usage().is_estimated) == ("gen-1", "stop", False)


@pytest.mark.parametrize("usage", [None, {"prompt_tokens": 0, "completion_tokens": 0}])
def test_chat_without_usage_is_estimated(usage):
    reader = ChatReader(True, prompt_bytes=400)
    call = {"tool_calls": [{"function": {"name": "f", "arguments": "1" * 20}}]}
    reader.feed(chunk({"reasoning_content": "x" * 20}) + chunk(call, usage=usage))
    assert reader.has_content and not reader.has_text
    assert reader.usage().is_estimated and tokens(reader) == Tokens(100, 0, 0, 0, 55)


@pytest.mark.parametrize("failure", [{"type": "overloaded_error"}, {"code": 529}, {"code": "529", "type": "None"}])
def test_chat_overloads_inside_a_stream(failure):
    assert read(chunk({"content": "Hi"}), chunk(error=failure), dialect=ChatReader).error_type == "overloaded_error"


@pytest.mark.parametrize("extra", [{"prompt_tokens": 0, "completion_tokens": 0}, {"prompt_tokens": 1000}])
def test_each_dialect_goes_by_its_own_counts(extra):
    assert tokens(read(start(**extra), totals(), STOP)) == Tokens(1000, 0, 0, 0, 500)
    both = {"prompt_tokens": 30, "completion_tokens": 20, "input_tokens": 0, "output_tokens": 0}
    assert tokens(read(chunk({}, "stop", usage=both), dialect=ChatReader)) == Tokens(30, 0, 0, 0, 20)


def test_chat_takes_cache_writes_out_of_the_prompt_when_only_their_split_is_given():
    usage = {"prompt_tokens": 1000, "completion_tokens": 1, "cache_creation": {"ephemeral_1h_input_tokens": 900}}
    assert tokens(read(chunk({}, "stop", usage=usage), dialect=ChatReader)) == Tokens(100, 0, 0, 900, 1)


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        (
            {"prompt_tokens_details": {"cache_creation_token_details": {"ephemeral_1h_input_tokens": 900}}},
            (100, 0, 0, 900),
        ),
        ({"cache_read_input_tokens": 20_000}, (1000, 20_000, 0, 0)),
        ({"cache_read_input_tokens": 900, "cache_creation_input_tokens": 5000}, (100, 900, 5000, 0)),
    ],
)
def test_chat_reads_the_cache_as_other_relays_report_it(counts, expected):
    usage = {"prompt_tokens": 1000, "completion_tokens": 1, **counts}
    assert tokens(read(chunk({}, "stop", usage=usage), dialect=ChatReader))[:4] == expected


@pytest.mark.parametrize("content", ["x" * 400, [{"type": "text", "text": "x" * 400}]])
@pytest.mark.parametrize("nothing", ["", {}, None])
def test_chat_with_an_empty_error_is_not_free(content, nothing):
    reader = read(chunk({"content": content}, "stop", error=nothing), dialect=ChatReader)
    assert reader.error_type is None and tokens(reader).output == 100


def test_a_running_count_is_not_final_until_the_chat_has_finished():
    counted = chunk({"content": "Hi"}, usage={"prompt_tokens": 9, "completion_tokens": 1})
    assert read(counted, dialect=ChatReader).usage().is_estimated
    assert not read(counted, chunk({}, "stop"), dialect=ChatReader).usage().is_estimated


def test_chat_keeps_its_model_and_takes_a_bare_error_finish_for_an_error():
    reader = read(chunk({"content": "Hi"}, id=None), chunk({}, "error", id=None, model=None), dialect=ChatReader)
    assert (reader.model, reader.error_type) == ("gpt-x", "api_error")


def test_odd_content_does_not_cost_a_reply_its_counts():
    native = {**message(), "content": [{"type": "text", "text": "\ud83d"}]}
    said = {"content": "\ud83d", "tool_calls": [{"function": {"name": "f", "arguments": {"a": 1}}}]}
    chat = {"choices": [{"message": said}], "usage": {"prompt_tokens": 1000, "completion_tokens": 5}}
    for dialect, body in ((MessagesReader, native), (ChatReader, chat)):
        assert tokens(feed([json.dumps(body).encode()], dialect, stream=False)).input == 1000


@pytest.mark.parametrize("model", ["claude-opus-4.7", "anthropic/claude-4.7-opus-20260416", "claude-5-sonnet"])
def test_a_relays_spelling_gets_its_models_estimate(model):
    assert estimate_tokens(model, 2900) == 1000


def test_the_larger_limit_and_each_fallback_are_read_from_a_request():
    assert read_ask(b'{"max_tokens": 900, "max_completion_tokens": 1}').max_tokens == 900
    asked = read_ask(b'{"model": "a", "max_tokens": 1, "fallbacks": [{"model": "b", "max_tokens": 9}, {"model": "c"}]}')
    assert [(ask.model, ask.max_tokens) for ask in asked.fallbacks] == [("b", 9), ("c", 1)]


def test_an_inline_image_does_not_count_by_its_base64():
    assert prompt_bytes(b'{"url":"data:image/png;base64,' + b"A" * 2**20 + b'"}') < 7000


@pytest.mark.parametrize(
    "pack",
    [
        gzip.compress,
        zlib.compress,
        lambda data: gzip.compress(data) + bytes(9),
        lambda data: gzip.compress(data[:9]) + gzip.compress(data[9:]),
    ],
)
def test_inflating_however_it_is_cut(pack):
    packed, inflater = pack(b"some text " * 50), Inflater("gzip")
    assert b"".join(inflater.inflate(bytes([byte])) for byte in packed) == b"some text " * 50
    assert Inflater("deflate").inflate(packed) == b"some text " * 50


def test_a_small_body_may_not_inflate_without_bound():
    with pytest.raises(ValueError, match="past the limit"):
        Inflater("gzip", free_bytes=1000).inflate(gzip.compress(bytes(10**7)))


@pytest.mark.parametrize(
    ("offer", "sent"),
    [
        ("gzip, deflate, br, zstd", "gzip, deflate"),
        ("GZIP;q=0.5,deflate", "GZIP;q=0.5,deflate"),
        ("br, gzip;q=0.1, *", "gzip;q=0.1"),
        ("zstd", "identity"),
    ],
)
def test_accept_encoding_is_narrowed(offer, sent):
    assert narrow_accept_encoding(offer) == sent


@given(PLACES)
def test_batch_results_however_they_are_cut(places):
    lines = [
        {"custom_id": "a", "result": {"type": "succeeded", "message": message()}},
        {"custom_id": "b", "result": {"type": "expired"}},
        "nonsense",
        {"custom_id": "c", "result": {"type": "succeeded", "message": message(input_tokens=3)}},
    ]
    results = ResultsReader()
    found = [
        entry for piece in cut("\r\n".join(map(json.dumps, lines)).encode(), places) for entry in results.feed(piece)
    ]
    found += results.finish()
    assert [(id, tokens(reader).input) for id, reader in found] == [("a", 1000), ("c", 3)] and results.bad_lines == 1


def test_a_result_that_succeeded_and_cannot_be_read_is_not_passed_over():
    line = json.dumps({"custom_id": "a", "result": {"type": "succeeded", "message": {"content": 7}}})
    assert [(id, reader.usage()) for id, reader in ResultsReader().feed(line.encode() + b"\n")] == [("a", None)]


def test_only_the_results_url_is_rewritten():
    body = b'{"b":1, "results_url" : "https://api.example/x/v1/messages/batches/msgbatch_1/results","a":null}'
    wanted = b'{"b":1, "results_url" : "http://m\\"/v1/messages/batches/msgbatch_1/results","a":null}'
    assert point_results_at(body, 'http://m"') == wanted
