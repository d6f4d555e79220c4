"""What people wait for: the page, the API and the commands. Each function yields a table's heads, then its rows."""

import contextlib
from functools import partial

from benchmarks.ledger_queries import sample
from benchmarks.ledger_timing import duration, medians

# No call is relayed, so the server's upstream is a port that nothing listens on.
NO_UPSTREAM = "http://127.0.0.1:9"

_MONTH = "since=2026-11-01&until=2026-12-01"
_DAY = "since=2026-11-17&until=2026-11-18"
_ROUTES = (
    "/?{month}",
    "/?{month}&tz=Asia/Kathmandu",
    "/?{month}&by=model",
    "/?{month}&by=customer",
    "/?{month}&key=key-007",
    "/?{month}&customer=customer-00",
    "/?{month}&model=claude-opus-4-6",
    "/?{day}",
    "/?{day}&by=tag:feature",
    "/calls",
    "/calls?key=key-007",
    "/calls?customer=customer-00&outcome=error",
    "/calls?outcome=error,truncated",
    "/calls?outcome=interrupted",
    "/calls?model=claude-opus-4-1",
    "/calls?tag=feature=feature-3",
    "/call?id={id}",
    "/api/report?{month}",
    "/api/report?{month}&by=key,model",
    "/api/report?{month}&by=day,key&tz=Asia/Kolkata",
    "/api/report?{month}&by=key,model&tz=Asia/Kolkata",
    "/api/report?{month}&by=day,key,model&tz=Asia/Kolkata",
    "/api/report?{day}&by=tag:feature",
    "/api/requests",
    "/api/requests?limit=1000&format=csv",
    "/api/requests/{id}",
    "/metrics",
    "/readyz",
)
_COMMANDS = (
    "--version",
    "--help",
    "report --since 2026-11",
    "report --since 2026-11 --by day,model --tz Asia/Kolkata",
    "requests",
    "show {id}",
    "prices",
    "keys list",
    "customers list",
    "customers set customer-00 --markup 20",
    "budgets list",
    "statement --customer customer-00 --month 2026-11",
)


def routes(*months):
    yield "Route", *(f"{month.calls:,} calls" for month in months)
    ids = [sample(month, 1)[0].id for month in months]
    with contextlib.ExitStack() as stack:
        for month in months:
            stack.callback(month.meter.kill)
            stack.callback(month.meter.serve(NO_UPSTREAM).stop)
        for route in _ROUTES:
            paths = [route.format(month=_MONTH, day=_DAY, id=id) for id in ids]
            works = (partial(_get, month.meter, path) for month, path in zip(months, paths, strict=True))
            yield f"`{route.format(month='MONTH', day='DAY', id='ID')}`", *map(duration, medians(5, *works))


def commands(*months):
    yield "Command", *(f"{month.calls:,} calls" for month in months)
    ids = [sample(month, 1)[0].id for month in months]
    for command in _COMMANDS:
        works = (
            partial(month.meter.run, *command.format(id=id).split()) for month, id in zip(months, ids, strict=True)
        )
        yield f"`meter {command.format(id='ID')}`", *map(duration, medians(3, *works))


def _get(meter, path):
    with meter.admin(path) as response:
        body = response.read()
    assert response.status == 200, (path, body)
