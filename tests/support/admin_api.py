"""An organization's reports at Anthropic, as a reply function for `Upstream`. It keeps books of its own."""

import json
from collections import Counter, defaultdict
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import partial
from urllib.parse import parse_qs, urlsplit

from anthropic.types.beta.organization.analytics import BetaAnalyticsCostItem, BetaAnalyticsUsageItem
from anthropic.types.organization import APIKey

from tests.support.upstream import MODEL, Reply

ADMIN_KEY = "sk-ant-admin01-" + "Zy" * 40
BETA = "analytics-usage-cost-2026-08-24"
TOKENS = ("input", "read", "write_5m", "write_1h", "output")


def as_admin(meter, url, **env):
    """Gives `meter`'s later commands the admin key, and `url` as the place of the reports."""
    meter.env = partial(meter.env, **{"ANTHROPIC_ADMIN_KEY": ADMIN_KEY, "METER_UPSTREAM": url, **env})


class Organization:
    def __init__(self, page_size=2):
        self.page_size = page_size
        self.refreshed_at = None
        """By default, the reports are up to date."""
        self.discount = Decimal(0)
        self._keys = []
        self._usage = defaultdict(Counter)
        self._cents = Counter()

    def add_key(self, name, secret):
        id = f"apikey_{len(self._keys):02}"
        fixed = {"type": "api_key", "status": "active", "key_type": "legacy_workspace"}
        fixed |= {"created_at": "2026-01-01T00:00:00Z", "scope": {"type": "workspace", "workspace_id": "wrkspc_1"}}
        self._keys.append({"id": id, "name": name, "partial_key_hint": f"{secret[:16]}...{secret[-4:]}", **fixed})
        return id

    def charge(self, key_id, usd, day=None, model=MODEL, cost_type="tokens", **counts):
        """`counts` are any of `TOKENS`, `searches` and `requests`."""
        place = (day or str(datetime.now(UTC).date()), key_id, model)
        self._cents[*place, cost_type] += Decimal(usd) * 100
        if counts:
            self._usage[place].update({"requests": 1, **counts})

    def __call__(self, request):
        target = urlsplit(request.target)
        query = parse_qs(target.query)
        if request.header("x-api-key") != ADMIN_KEY:
            return Reply.error(401, "authentication_error")
        size = min(int(query["limit"][0]), self.page_size)
        if target.path == "/v1/organizations/api_keys":
            rest = [key for key in self._keys if key["id"] > query.get("after_id", [""])[0]]
            ids = [_accepted(APIKey, key)["id"] for key in rest[:size]] or [None]
            return Reply.json(
                {"data": rest[:size], "has_more": len(rest) > size, "first_id": ids[0], "last_id": ids[-1]}
            )
        since, until = (datetime.fromisoformat(query[name][0]) for name in ("starting_at", "ending_at"))
        rows, by = {
            "/v1/organizations/analytics/usage": (self._usage_rows, {"api_key_id", "model"}),
            "/v1/organizations/analytics/cost": (self._cost_rows, {"api_key_id", "model", "cost_type"}),
        }[target.path]
        well_asked = request.header("anthropic-beta") == BETA and query["time_bucket_width"] == ["1d"]
        if not (well_asked and set(query["group_by[]"]) == by and timedelta(0) < until - since <= timedelta(31)):
            return Reply.error(400, "invalid_request_error")
        found = [row for row in rows() if since <= datetime.fromisoformat(row["starting_at"]) < until]
        end = int(query.get("page", ["+0"])[0]) + size
        # The plus sign is lost unless the cursor is quoted.
        assert query.get("page", ["+"])[0].startswith("+")
        paging = {"has_more": end < len(found), "next_page": f"+{end}" if end < len(found) else None}
        refreshed_at = self.refreshed_at or f"{datetime.now(UTC).year + 2}-01-01T00:00:00Z"
        return Reply.json({"data": found[end - size : end], **paging, "data_refreshed_at": refreshed_at})

    def _usage_rows(self):
        for place, counts in list(self._usage.items()):
            usage = {
                "uncached_input_tokens": counts["input"],
                "cache_read_input_tokens": counts["read"],
                "cache_creation": {f"ephemeral_{ttl}_input_tokens": counts[f"write_{ttl}"] for ttl in ("5m", "1h")},
                "output_tokens": counts["output"],
                "server_tool_use": {"web_search_requests": counts["searches"]},
                "total_tokens": sum(counts[kind] for kind in TOKENS),
                "requests": counts["requests"],
            }
            yield _accepted(BetaAnalyticsUsageItem, _row(*place) | {"usage": usage})

    def _cost_rows(self):
        for (*place, cost_type), cents in list(self._cents.items()):
            cost = {"amount": f"{cents * (1 - self.discount):f}", "list_amount": f"{cents:f}", "currency": "USD"}
            yield _accepted(BetaAnalyticsCostItem, _row(*place, cost_type=cost_type) | {"cost": cost})


def _row(day, key_id, model, **group):
    start = datetime.fromisoformat(f"{day}T00:00Z")
    times = {"starting_at": start.isoformat(), "ending_at": (start + timedelta(1)).isoformat()}
    return {**times, "group": {"api_key_id": key_id, "model": model, **group}}


def _accepted(sdk_type, value):
    sdk_type.model_validate_json(json.dumps(value), strict=True, extra="forbid")
    return value
