"""Errors of meter's own, in the API's shape."""

import msgspec
from aiohttp import web

from meter.wire.reader import error_type_for


class Refusal(Exception):
    def __init__(self, status: int, cause: str, retry_after: int | None = None) -> None:
        super().__init__(cause)
        self.status = status
        self.error_type = error_type_for(status)
        self._retry_after = retry_after

    def response(self, call_id: str | None = None) -> web.Response:
        error = {"type": self.error_type, "message": f"meter: {self}"}
        headers = {"x-meter-id": call_id} if call_id else {}
        if self._retry_after:
            headers["retry-after"] = str(self._retry_after)
        body = msgspec.json.encode({"type": "error", "error": error, "request_id": None})
        return web.Response(status=self.status, body=body, headers=headers, content_type="application/json")
