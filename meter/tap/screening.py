"""Tenants share one account, so their requests must not point at its other data, or bill someone else."""

import json
from collections.abc import Iterator
from typing import Any

import msgspec
import stringzilla

from meter.tap.refusal import Refusal
from meter.wire.reader import UNREADABLE
from meter.wire.request import batch_entries

# A field of these names shows in the bytes as it is, unless one of its characters is escaped.
_SUSPECT = (b'"file_id', b'"container"', b'"billing_policy"', b'"thread"', b"\\u005", b"\\u006", b"\\u007")
# Free-form JSON that belongs to the caller's own tools and formats.
_OPAQUE = frozenset({"input", "input_schema", "input_examples", "parameters", "schema", "json_schema", "metadata"})
# A code run's result names the files that it made, and goes back in the next turn.
_OWN_OUTPUT = ("code_execution_output", "bash_code_execution_output")
_MAX_CONTAINERS = 1000


def screen(body: bytes, batch: bool) -> set[str]:
    """Refuses what no tenant may send, and returns the containers that the request names."""
    if (body[:1] != b"{" and body.lstrip()[:1] != b"{") or b"\0" in body[:4]:
        raise Refusal(400, "the request body must be a JSON object in UTF-8")
    if not _is_suspect(body):
        return set()
    try:
        if batch:
            _refuse_repeats_in_batch(body)
        parts = [bytes(entry) for entry in batch_entries(body)] if batch else [body]
        containers = {id for part in parts if _is_suspect(part) for id in _screen_request(_parse(part))}
    except UNREADABLE:
        raise Refusal(400, "the request body is not the JSON that this endpoint takes") from None
    if len(containers) > _MAX_CONTAINERS:
        raise Refusal(400, f"a batch may name at most {_MAX_CONTAINERS} containers")
    return containers


def asking_for_usage(body: bytes) -> bytes | None:
    """A chat request changed to ask for its stream's usage, or None if it needs no change."""
    try:
        request = _parse(body)
        options = request.get("stream_options") or {}
        if not request.get("stream") or options.get("include_usage") is True:
            return None
        fields = msgspec.json.decode(body, type=dict[str, msgspec.Raw])
        return msgspec.json.encode({**fields, "stream_options": {**options, "include_usage": True}})
    except (*UNREADABLE, AttributeError):
        raise Refusal(400, "the request body is not the JSON that this endpoint takes") from None


def _is_suspect(body: bytes) -> bool:
    # On a long prompt, a regular expression would cost as much as all the rest of the call.
    return any(stringzilla.contains(body, mark) for mark in _SUSPECT)


def _parse(body: bytes) -> Any:
    return json.loads(body.decode(), object_pairs_hook=_without_repeats)


def _refuse_repeats_in_batch(body: bytes) -> None:
    json.loads(body.decode(), object_pairs_hook=lambda pairs: bool(_without_repeats(pairs)))


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """The upstream might read the first of two fields where meter reads the last."""
    if len(fields := dict(pairs)) < len(pairs):
        raise Refusal(400, "an object in the request body has the same field twice")
    return fields


def _screen_request(request: Any) -> Iterator[str]:
    if not isinstance(request, dict):
        raise ValueError("not an object")
    if request.get("billing_policy") is not None:
        raise Refusal(403, "this key may not set billing_policy")
    if request.get("thread") not in (None, {"type": "create"}):
        raise Refusal(403, "this key may not continue a stored thread")
    _refuse_files(request)
    container = request.get("container")
    if isinstance(container, dict):
        skills = container.get("skills") or []
        if not (isinstance(skills, list) and all(isinstance(s, dict) and s.get("type") == "anthropic" for s in skills)):
            raise Refusal(403, "this key may not use the account's custom skills")
        container = container.get("id")
    if container is not None:
        if not (isinstance(container, str) and container.isprintable()):
            raise ValueError("not an id")
        yield container


def _refuse_files(value: Any) -> None:
    if isinstance(value, list):
        for item in value:
            _refuse_files(item)
    elif isinstance(value, dict):
        if (value.get("file_id") or value.get("file_ids")) and value.get("type") not in _OWN_OUTPUT:
            raise Refusal(403, "this key may not use file ids; send the content itself")
        for name, member in value.items():
            if name not in _OPAQUE:
                _refuse_files(member)
