"""The manual, against the product."""

import inspect
import os
import re
import shutil
import signal
import subprocess
import sys
from decimal import Decimal
from pathlib import Path

import click
import pytest

from meter.cli import main
from meter.demo.simulator import Simulator
from meter.ledger import listing, report
from meter.ledger.call import OUTCOMES
from meter.pricing.price_file import TERMS
from meter.pricing.table import PriceTable
from meter.tap import headers
from tests.support import ROOT, eventually, free_port, program
from tests.support.calls import closed_call, put
from tests.support.commands import run
from tests.support.meter import KEY

README, REFERENCE, PRICING = ROOT / "README.md", ROOT / "docs/reference.md", ROOT / "docs/pricing.md"
PAGES = [README, *sorted(ROOT.glob("docs/*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
VARIABLE = re.compile(r"\bMETER_[A-Z_]+")

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return [code for named, code in FENCED.findall(page.read_text()) if named == language]


def section(page, title):
    return re.search(rf"^#+ {title}\n(.*?)(?=^#|\Z)", FENCED.sub("", page.read_text()), re.MULTILINE | re.DOTALL)[1]


def first_column(text):
    return {name for cell in re.findall(r"^\|(.*?)\|", text, re.MULTILINE) for name in re.findall(r"`(.*?)`", cell)}


def contexts(command=main, name="meter", parent=None):
    """Each command's, groups included."""
    context = click.Context(command, parent, name)
    yield context
    for child in command.list_commands(context) if isinstance(command, click.Group) else ():
        yield from contexts(command.get_command(context, child), child, context)


COMMANDS = {context.command_path: context for context in contexts()}


# The reference


def option_rows(context):
    rows = {}
    for option in context.command.params:
        if isinstance(option, click.Option):
            assert option.help, f"{context.command_path} {option.opts[0]} has no help"
            extra = option.get_help_extra(context)
            default = "Required" if option.required else extra.get("default", "").strip("()")
            variable = f"`{option.envvar}`" if option.envvar else ""
            cells = (f"`{option.get_help_record(context)[0]}`", option.help, default, variable)
            rows[option.opts[0]] = "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"
    return rows


def option_table(rows):
    return "\n".join(["| Option | Meaning | Default | Variable |", "| --- | --- | --- | --- |", *rows]) if rows else ""


def commands_in_markdown():
    of_report = option_rows(COMMANDS["meter report"])
    shared = {
        "Ledger options": [of_report.pop(name) for name in ("--data-dir", "--database", "--prices")],
        "Filters": [row for name, row in of_report.items() if name not in ("--by", "--format")],
    }
    parts = ["## Shared options", "Every command takes `-h` or `--help`, and `meter --version` prints the version."]
    for title, rows in shared.items():
        parts += [f"### {title}", option_table(rows)]
    parts.append("## Commands")
    for name, context in COMMANDS.items():
        if isinstance(context.command, click.Group):
            continue
        own = list(option_rows(context).values())
        taken = [title for title, rows in shared.items() if set(rows) <= set(own)]
        links = " and ".join(f"the [{title.lower()}](#{anchor(title)})" for title in taken)
        parts += [
            f"### {name}",
            f"`{' '.join([name, *context.command.collect_usage_pieces(context)])}`" + f", with {links}" * bool(links),
            inspect.cleandoc(context.command.help),
            option_table([row for row in own if not any(row in shared[title] for title in taken)]),
        ]
    return "\n\n".join(filter(None, parts)) + "\n"


def test_the_reference_has_each_command_and_option_as_it_is():
    """After a change that is meant, rewrite the page with METER_UPDATE_GOLDEN=1."""
    wanted = "".join(REFERENCE.read_text().partition("-->\n")[:2]) + "\n" + commands_in_markdown()
    if os.environ.get("METER_UPDATE_GOLDEN"):
        REFERENCE.write_text(wanted)
    assert REFERENCE.read_text() == wanted, "rewrite it with METER_UPDATE_GOLDEN=1"


def test_the_reference_has_each_variable_and_no_other():
    of_options = {option.envvar for context in COMMANDS.values() for option in context.command.params} - {None}
    in_source = {name for path in ROOT.glob("meter/**/*.py") for name in VARIABLE.findall(path.read_text())}
    assert set(VARIABLE.findall(re.sub("<!--.*-->", "", REFERENCE.read_text()))) == of_options | in_source


def test_the_reference_has_each_field_and_no_other(books):
    [call] = put(books, closed_call())
    assert first_column(section(REFERENCE, "A call")) == {*listing.find(books.ledger, call.id), *OUTCOMES}
    assert first_column(section(REFERENCE, "A report row")) == set(report.TOTAL_FIELDS)


# The other pages


def unknown_words(text):
    """What a page's `meter ...` lines name that the command line lacks."""
    lines = [line for _, code in FENCED.findall(text) for line in code.splitlines()]
    for line in (*lines, *re.findall(r"`([^`]+)`", FENCED.sub("", text))):
        if not (typed := re.search(r"(?:^|[$|] |=\S+ )meter ([a-z].*?)(?: -- | #| \||$)", line)):
            continue
        name, words = "meter", typed[1].split()
        while words and isinstance(COMMANDS[name].command, click.Group):
            if (name := f"{name} {words.pop(0)}") not in COMMANDS:
                yield name
                break
        else:
            known = {option for parameter in COMMANDS[name].command.params for option in parameter.opts}
            yield from (f"{name} {word}" for word in re.findall(r"(?<!\S)--[\w-]+", typed[1]) if word not in known)


@each_page
def test_a_page_names_only_commands_and_options_that_exist(page):
    assert list(unknown_words(page.read_text())) == []


def test_a_stale_command_is_found():
    text = "`meter keys burn`, `meter report --by key --per day`\n```sh\nA=1 meter serve --prot 1\n```\n"
    assert set(unknown_words(text)) == {"meter keys burn", "meter report --per", "meter serve --prot"}


def anchor(title):
    return re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")


@each_page
def test_links_resolve(page):
    broken = []
    for link in re.findall(r"\]\((?!\w+:)(.*?)\)", FENCED.sub("", page.read_text())):
        path, _, wanted = link.partition("#")
        target = page.parent / path if path else page
        titles = re.findall(r"(?m)^#+ (.*)", FENCED.sub("", target.read_text())) if wanted and target.exists() else []
        if not target.exists() or (wanted and wanted not in map(anchor, titles)):
            broken.append(link)
    assert broken == []


def test_the_readme_lists_every_page():
    assert {ROOT / path for path in re.findall(r"\]\((.*?)\)", section(README, "Manual"))} == set(PAGES[1:])


def test_every_header_that_is_held_back_is_listed():
    listed = re.findall(r"`(.*?)`", section(ROOT / "docs/clients.md", "What meter changes").lower())
    assert {name.decode() for name in headers.NOT_SENT_UP_FOR_TENANTS | headers.NOT_SENT_DOWN_FOR_TENANTS} <= {*listed}


def test_the_pricing_page_is_true(meter, books, tmp_path):
    (tmp_path / "own.toml").write_text(blocks(PRICING, "toml")[0])
    assert PriceTable(tmp_path / "own.toml").name_of("house-model") == "claude-sonnet-4-6"
    assert first_column(section(PRICING, "The price file")) >= set(TERMS)
    spelt, names = zip(*re.findall(r"`(.*)` \| `(.*)`", section(PRICING, "Finding the model")), strict=True)
    assert tuple(map(books.prices.name_of, spelt)) == names
    cached = {"cache_read_input_tokens": 20_000, "cache_creation_input_tokens": 2_000}
    [call] = put(books, closed_call("2027-01-05", reported=cached))
    assert run(meter, "show", call.id).stdout.endswith(blocks(PRICING, "")[0])


def test_the_quick_start(meter, tmp_path):
    """As written, but for the port. The clone's `.venv` is this environment, so that make installs nothing."""
    program("make"), program("curl")
    for name in ("Makefile", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / ".venv").mkdir()
    (tmp_path / ".venv/bin").symlink_to(Path(sys.executable).parent)
    (tmp_path / ".venv/run.stamp").touch()
    first, second = blocks(README, "sh")
    port, log, seen = free_port(), tmp_path / "log", []
    with Simulator(on_call=seen.append).running() as upstream, log.open("w") as output:
        env = meter.env(METER_UPSTREAM=upstream, METER_PORT=port, METER_ADMIN_PORT=0, ANTHROPIC_API_KEY=KEY)
        # `make test ARGS=...` hands its arguments down in these.
        shell = {"cwd": tmp_path, "env": env | {"MAKEFLAGS": "", "ARGS": ""}, "text": True}
        with subprocess.Popen(["sh", "-ec", first], stdout=output, start_new_session=True, **shell) as server:
            try:
                eventually(lambda: "ANTHROPIC_BASE_URL" in log.read_text(), 60)
                printed = subprocess.check_output(["sh", "-ec", second.replace(":8787", f":{port}")], **shell)
            finally:
                os.killpg(server.pid, signal.SIGKILL)
    [call] = seen
    cost = Decimal(call.usage["input_tokens"] + 5 * call.usage["output_tokens"]) / 10**6
    name, calls, *_, shown = printed.splitlines()[-1].split()
    assert (name, calls, Decimal(shown.removeprefix("$"))) == ("total", "1", cost)


def test_each_row_of_the_fault_table_names_a_test_that_exists():
    rows = [
        line.split("|")[-2].strip()
        for line in (ROOT / "docs/faults.md").read_text().splitlines()
        if line.count("|") == 6
    ][2:]
    source = "".join((ROOT / f"tests/test_{name}.py").read_text() for name in ("faults", "relay"))
    assert len(rows) > 20 and not [name for name in rows if f"def {name.strip('`')}(" not in source]
