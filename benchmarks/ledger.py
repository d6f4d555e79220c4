"""The ledger's speed on a small and a large month, as Markdown tables. docs/performance.md has the method."""

import argparse
import contextlib
import tempfile
from pathlib import Path

from benchmarks import ledger_build, ledger_jobs, ledger_queries, ledger_surfaces

SMALL = 100_000
DATABASES = ("sqlite", "postgresql")
# Those that write come last, so that the others see the ledgers as they were built.
PARTS = {
    "storage": ledger_queries.storage,
    "reports": ledger_queries.reports,
    "lookups": ledger_queries.lookups,
    "routes": ledger_surfaces.routes,
    "commands": ledger_surfaces.commands,
    "statement": ledger_jobs.statement,
    "catch-up": ledger_jobs.catch_up,
    "jobs": ledger_jobs.bulk_jobs,
}


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ledger", description=__doc__)
    parser.add_argument("--calls", type=int, default=10_000_000, metavar="N", help="the size of the large ledger")
    parser.add_argument("--only", choices=DATABASES, help="one database, and not both")
    parser.add_argument("--part", choices=PARTS, action="append", help="one table, and not all; may be repeated")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the ledgers here, and use those already here")
    options = parser.parse_args(argv)
    if options.calls < SMALL:
        parser.error(f"--calls must be at least {SMALL:,}, the size of the small ledger")
    with contextlib.ExitStack() as stack:
        home = options.keep
        if home is None:
            home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="meter-ledgers-")))
            home.chmod(0o711)  # Under root, PostgreSQL runs as another user.
        home.mkdir(parents=True, exist_ok=True)
        for database in [options.only] if options.only else DATABASES:
            _measure(database, home.absolute(), options.calls, options.part or PARTS)


def _measure(database, home, calls, parts):
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(ledger_build.postgres_in(home / "server")) if database == "postgresql" else None
        small, large = (ledger_build.month_in(home / f"{database}-{count}", count, server) for count in (SMALL, calls))
        for month in (small, large):
            stack.callback(month.ledger.close)
        for part in parts:
            print(f"\n### {database}: {part}\n")
            for number, row in enumerate(PARTS[part](small, large)):
                print(f"| {' | '.join(row)} |" + f"\n|{' --- |' * len(row)}" * (number == 0), flush=True)


if __name__ == "__main__":
    main()
