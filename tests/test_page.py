import contextlib
import csv
import io
import json
import re
import subprocess
from decimal import Decimal
from zoneinfo import ZoneInfo

import pytest
from playwright.sync_api import sync_playwright

from meter.admin import formats
from meter.admin.chart import COLOURS
from meter.admin.overview import overview
from meter.admin.window import Window
from meter.ledger.journal import Journal
from meter.ledger.prune import prune
from meter.ledger.selection import Selection
from meter.ledger.times import DAY, HOUR, SECOND, now, parse_time
from meter.wire.usage import Usage
from tests.support import program
from tests.support.admin import TAP_URL, serving
from tests.support.calls import at, closed_call, put
from tests.support.commands import run
from tests.support.meter import COMMAND
from tests.support.upstream import MODEL

MARKUP = """</title></svg><script>alert(1)</script><img src=x onerror=alert(1)>"'&{{7*7}}"""
NEW_RATES = '[[price]]\nmodels = ["claude-unheard-of"]\ninput = 1\noutput = 2\n'
MARCH = "since=2026-03-01&until=2026-04-01"
OFFLINE = (
    *("--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-pings"),
    *("--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"),
)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"), args=OFFLINE)


@pytest.fixture
def tab(browser):
    """Fails the test on any console message, a breach of the content security policy included."""
    tab, said = browser.new_page(), []
    tab.on("console", lambda message: said.append(message.text))
    tab.on("pageerror", lambda error: said.append(str(error)))
    yield tab
    tab.close()
    assert not said


@pytest.fixture
def admin(meter, books):
    with serving(meter, books):
        yield meter.admin


@pytest.fixture
def visit(meter, admin, tab):
    return lambda path: tab.goto(meter.admin_url + path) and tab


def amounts(tab, selector):
    return tab.locator(f"{selector} data").evaluate_all("found => found.map(data => data.value)")


def text(tab, selector):
    return " ".join(tab.inner_text(selector).split())


def follow(tab, selector):
    with tab.expect_navigation():
        tab.locator(selector).first.click()


def download(tab, selector):
    with tab.expect_download() as started:
        tab.locator(selector).get_by_text("CSV").click()
    return list(csv.DictReader(io.StringIO(started.value.path().read_text())))


def test_from_the_demos_overview_to_one_charge(meter, tab):
    command = [COMMAND, "demo", "--port=0", "--admin-port=0", f"--data-dir={meter.data_dir}"]
    with subprocess.Popen(command, env=meter.env(), stdout=subprocess.PIPE, text=True) as demo:
        try:
            meter.admin_url = next(line.split()[1] for line in demo.stdout if line.split()[:1] == ["page"])
            tab.goto(meter.admin_url)
            follow(tab, "text=7 days")
            follow(tab, ".chart.wide a[aria-label]")
            day = [f"--{option}" for option in tab.url.partition("?")[2].split("&")]
            totals = json.loads(run(meter, "report", *day, "--format=json").stdout)
            assert amounts(tab, "#groups tbody .strong") == [row["cost_usd"] for row in totals if row["cost_usd"]]
            assert [row["cost_usd"] for row in download(tab, "#groups")] == [row["cost_usd"] or "" for row in totals]
            assert Decimal(amounts(tab, "#spend")[0]) == sum(Decimal(row["cost_usd"] or 0) for row in totals)

            follow(tab, "#groups tbody a")
            assert len(download(tab, "main")) == totals[0]["requests"]
            follow(tab, "tbody tr:has(.good) a")
            call = json.loads(run(meter, "show", text(tab, ".heading code"), "--format=json").stdout)
            assert call["key"] == totals[0]["key"]
            assert text(tab, "#cost") == f"${call['cost_usd']}"
            lines = [line[name] for line in call["lines"] for name in ("rate_usd", "cost_usd")]
            assert amounts(tab, ".charge") == [*lines, call["cost_usd"]]
        finally:
            demo.terminate()


def test_an_empty_ledger_shows_how_to_connect(admin):
    for path in ("/", "/calls"):
        assert f"export ANTHROPIC_BASE_URL={TAP_URL}" in admin(path).read().decode()


def test_callers_text_stays_text(books, visit):
    put(books, closed_call(customer=MARKUP, tags={"note": MARKUP}, stop_reason=MARKUP, message_id="msg_1"))
    put(books, closed_call(model=MARKUP, error_type="overloaded_error", outcome="error", message_id="msg_2"))
    for path in ("/?by=customer", "/?by=model", "/?by=tag:note", "/calls", "/call?id=msg_1", "/call?id=msg_2"):
        tab = visit(path)
        assert MARKUP in tab.text_content("main")
        assert not tab.locator("script, main img, [style], style").count()
    for by in ("customer", "tag:note"):
        assert MARKUP in visit(f"/?by={by}").text_content(".chart.wide a title")
        follow(tab, "#groups tbody a")
        assert (tab.locator("tbody tr").count(), text(tab, ".chip bdi").removeprefix("note=")) == (1, MARKUP)


def test_what_is_not_known_is_marked_and_never_zero(books, visit):
    estimate = Usage({"input_tokens": 1000}, estimated_output=500)
    put(
        books,
        closed_call("2026-03-01", customer="plain"),
        closed_call("2026-03-02", customer="estimate", usage=estimate, outcome="disconnected"),
        closed_call("2026-03-03", customer="no rate", model="claude-unheard-of"),
        closed_call("2026-03-04", customer="no usage", usage=None, message_id="msg_lost"),
        closed_call("2026-03-05", customer="batch", usage=None, free=True, batch_id="b1", batch_step="created"),
    )
    tab = visit(f"/?{MARCH}&by=customer")
    names, costs = (tab.locator(f"#groups tbody {cell}").all_inner_texts() for cell in ("th", ".strong"))
    assert dict(zip(names, costs, strict=True)) == {
        "plain": "$0.0105",
        "estimate": "$0.0105*",
        "no rate": "unpriced*",
        "no usage": "unknown*",
        "batch": "$0.00*",
    }
    assert text(tab, "#spend .figure") == "$0.021*"
    assert all(f"* 1 {word}" in text(tab, "#groups") for word in ("estimated", "unpriced", "unknown", "batches"))
    assert tab.locator('.chart.wide [aria-label="Mon 2 Mar 2026: $0.0105* (1 estimated)"]').count() == 1
    costs = visit("/calls").locator("tbody .strong").all_inner_texts()
    assert costs == ["$0.00", "unknown", "unpriced", "~$0.0105", "$0.0105"]
    assert text(visit("/call?id=msg_lost"), "#cost") == "unknown"


def test_groups_past_the_colours_are_drawn_as_one(database, books, visit):
    for number in range(COLOURS + 3):
        customer = f"c{number}" if number else ""
        put(books, *(closed_call("2026-03-02", customer=customer, tags={"n": str(number)}) for _ in range(20 - number)))
    for by in ("customer", "tag:n"):
        titles = visit(f"/?{MARCH}&by={by}").locator(".chart.wide a title").all_text_contents()
        assert len(titles) == COLOURS + 1
        assert titles[-1] == "Mon 2 Mar 2026\n3 more: $0.378\nAll: $1.63"


def test_overload_now_ignores_the_range(books, visit):
    refused = {"usage": None, "free": True, "outcome": "error", "error_type": "overloaded_error"}
    put(books, closed_call(now() - HOUR, **refused), *(closed_call() for _ in range(3)))
    assert "3 calls none overloaded" in text(visit(f"/?{MARCH}"), "#now")
    put(books, closed_call(now() - SECOND, **refused))
    assert f"25.0% overloaded, most on {MODEL}" in text(visit(f"/?{MARCH}"), "#now")


def test_the_errors_link_lists_the_calls_that_it_counts(books, visit):
    outcomes = ("complete", "error", "truncated", "disconnected")
    put(books, *(closed_call("2026-03-02", outcome=outcome) for outcome in outcomes))
    tab = visit(f"/?{MARCH}")
    tab.get_by_role("link", name="50.0% errors").click()
    tab.click("summary")
    with tab.expect_navigation():
        tab.get_by_role("button", name="Apply").click()
    assert sorted(tab.locator("tbody .badge").all_text_contents()) == ["error", "truncated"]


def test_spend_is_set_against_the_period_before(books, visit):
    put(books, *map(closed_call, ("2026-02-01", "2026-02-28T23:59", "2026-03-01", "2026-03-09", "2026-03-31")))
    assert "+50.0% on $0.021 in the period before" in text(visit(f"/?{MARCH}"), "#spend")
    assert "during which the ledger began" in text(visit("/?since=2026-03-01&until=2026-05-01"), "#spend")
    put(books, closed_call("2026-01-31T22:00"))
    assert "during which the ledger began" in text(visit("/?since=2026-02-01&until=2026-02-02"), "#spend")


def test_a_ledger_that_lags_is_not_shown_as_all_clear(books, visit, admin):
    put(books, closed_call())
    assert visit("/").locator("#now.good").count() == 1
    assert admin("/api/report").getheader("X-Meter-Notice") is None
    with contextlib.closing(Journal(books.folder.journal)) as journal:
        journal.note(closed_call(now() - HOUR))
        tab = visit("/")
        assert "seconds behind its journal" in text(tab, "#lag") and tab.locator("#now.warn").count() == 1
        assert "seconds behind its journal" in admin("/api/report").getheader("X-Meter-Notice")


def test_the_form_and_the_search_work_by_keyboard(books, visit):
    put(books, *(closed_call(at("2026-03-02") + n, customer="acme", request_id=f"req_{n}") for n in range(51)))
    tab = visit("/calls")
    tab.press("summary", "Enter")
    for value in (None, None, "Asia/Tokyo", None, "acme"):
        tab.keyboard.press("Tab")
        tab.keyboard.type(value or "")
    with tab.expect_navigation():
        tab.keyboard.press("Enter")
    assert tab.url.endswith("/calls?tz=Asia/Tokyo&customer=acme")
    follow(tab, "[rel=next]")
    assert tab.locator("tbody th").all_inner_texts() == ["2026-03-02 09:00:00"]
    tab.fill("[type=search]", " req_7 ")
    with tab.expect_navigation():
        tab.keyboard.press("Enter")
    assert "req_7" in text(tab, ".details")
    assert "09:00:00 Asia/Tokyo" in text(tab, ".heading")


def test_a_phone_never_scrolls_sideways(books, visit, tab):
    long = "x" * 200
    put(books, closed_call(customer=long, tags={"a" * 64: long}, error_type=long, message_id="msg_1"))
    tab.set_viewport_size({"width": 360, "height": 700})
    for path in ("/", f"/?by=customer&customer={long}", f"/?by=tag:{'a' * 64}", "/calls", "/call?id=msg_1"):
        assert visit(path).evaluate("document.documentElement.scrollWidth") == 360, path


def test_a_phone_breaks_no_choice_inside_a_word(books, visit, tab):
    put(books, closed_call())
    tab.set_viewport_size({"width": 360, "height": 700})
    for path in ("/", "/calls"):
        heights = visit(path).locator(".choices a").evaluate_all("found => found.map(link => link.offsetHeight)")
        assert len(set(heights)) == 1, path


def test_a_charges_total_stands_under_its_lines(books, visit):
    put(books, closed_call(message_id="msg_1"))
    costs = visit("/call?id=msg_1").locator(".charge .digits data").all()
    assert (len(costs), len({cost.bounding_box()["x"] for cost in costs})) == (3, 1)


def test_a_repriced_call_shows_both_charges(meter, books, visit, tmp_path):
    put(books, closed_call("2026-03-02", model="claude-unheard-of", message_id="msg_1"))
    (tmp_path / "prices.toml").write_text(NEW_RATES)
    run(meter, "reprice", "--yes", "--since=2026-03", f"--prices={tmp_path / 'prices.toml'}")
    tab = visit("/call?id=msg_1")
    assert [line["cost_usd"] for line in download(tab, ".charge >> nth=0")] == ["0.001", "0.001"]
    assert [line["cost_usd"] for line in download(tab, ".charge >> nth=1")] == ["", ""]


def test_pruned_days_are_summed_and_said_to_be_pruned(books, admin):
    put(books, closed_call("2025-01-10"), closed_call("2025-02-10"))
    prune(books.ledger, at("2025-02-01"))
    html = admin("/?since=2025-01-01").read().decode()
    assert "before 2025-02-01 were pruned" in html
    assert '<data value="0.021"' in html
    assert b"were pruned" in admin("/calls").read()
    # Only its period before needs the pruned rows.
    assert admin("/?since=2025-02-01T00:01&until=2025-02-20").status == 200


def test_any_range_in_any_zone_is_drawn(books, admin):
    put(books, *map(closed_call, ("2025-10-26T00:30", "2025-10-26T01:30", "2026-03-29T01:00")), closed_call())
    ranges = (
        *("", "since=1970-01-01", "until=1970-01-02", "since=1970-01-01&until=8999-01-01", "since=8999-01-01"),
        *("since=999999w", "since=now", "since=1s", "until=now", "since=2025-10-26&until=2025-10-27"),
        *("since=today", "since=1d&until=8999-01-01", "since=1999-01-01&until=2027-01-01", "since=1998-07-01"),
    )
    for zone in ("UTC", "Europe/Berlin", "Asia/Kathmandu", "America/Santiago"):
        for query in ranges:
            for path in ("/", "/calls"):
                assert admin(f"{path}?tz={zone}{query and '&'}{query}").status == 200, (path, zone, query)
    html = admin("/?tz=Europe/Berlin&since=2025-10-26&until=2025-10-27").read().decode()
    assert set(re.findall(r"calls\?since=2025-10-26T(02:00:00%2B0\d)", html)) == {"02:00:00%2B02", "02:00:00%2B01"}


def test_mistakes_get_a_page_that_names_them(books, admin):
    twins = put(books, closed_call(message_id="msg_1"), closed_call(message_id="msg_1"))
    for path, status, said in (
        ("/?sinse=7d", 400, "sinse: unknown"),
        ("/?by=day", 400, "by: the page takes"),
        ("/calls?tz=Mars", 400, "tz: no time zone"),
        ("/call", 400, "id: give"),
        ("/call?id=%3Cb%3E", 404, "no call has the id &#39;&lt;b&gt;"),
        ("/call?id=msg_1", 409, f'href="/call?id={twins[0].id}"'),
    ):
        response = admin(path)
        assert (response.status, said in response.read().decode()) == (status, True), path


def test_the_projection_goes_on_at_the_last_weeks_pace(books):
    moment = now() // DAY * DAY
    put(books, *(closed_call(moment - days * DAY) for days in range(1, 15)))
    projection = overview(books.ledger, Selection(), "key", moment).projection
    days_left = (Selection().or_this_month().until - moment) // DAY
    assert Decimal(projection.cost_usd) - Decimal(projection.so_far["cost_usd"]) == days_left * Decimal("0.0105")


@pytest.mark.parametrize(
    ("window", "moment", "before"),
    [
        ("2026-03-01 2026-04-01", "2026-06-01", "2026-02-01 2026-03-01"),
        ("2026-03-01 2026-04-01", "2026-03-10T12:02", "2026-02-01 2026-02-10T12:00"),
        ("2026-03-01 2026-04-01", "2026-03-31", "2026-02-01 2026-03-01"),
        ("2026-03-30 2026-03-31", "2026-06-01", "2026-03-29 2026-03-30"),
        ("2026-03-10T10:00 2026-03-10T12:00", "2026-06-01", "2026-03-10T08:00 2026-03-10T10:00"),
    ],
)
def test_the_period_before(window, moment, before):
    zone = ZoneInfo("Europe/Berlin")
    since, until, moment, *wanted = (parse_time("", time, zone) for time in f"{window} {moment} {before}".split())
    assert Window(since, until, zone).before(moment) == Window(*wanted, zone)


def test_rounding_hides_nothing():
    assert [formats.share(part, 10**5) for part in (0, 1, 99_999, 10**5)] == ["0%", "<0.1%", ">99.9%", "100%"]
    assert list(map(formats.axis_dollars, (0, 2e-05, 0.1 + 0.2, 2e6))) == ["$0", "$0.00002", "$0.30", "$2,000,000"]
    assert list(map(formats.duration, (None, 0, 1234, 119_600))) == ["-", "0 ms", "1.23 s", "2 min 0 s"]
