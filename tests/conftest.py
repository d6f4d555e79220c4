import os
import signal

import pytest
from hypothesis import HealthCheck, settings

from meter.ledger.books import Books
from tests.support.meter import Meter
from tests.support.postgres import Postgres
from tests.support.upstream import Upstream

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")

# A shell starts background jobs with these ignored, which the programs under test would inherit and respect.
for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"no test may skip in CI: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def postgres():
    """Shared between tests. One that stops its server makes a `Postgres` of its own."""
    server = Postgres("fsync=off", "max_connections=200")
    yield server
    server.remove()


@pytest.fixture(params=["sqlite", "postgresql"])
def database(request):
    """Runs the test on both databases. None stands for the default, SQLite in the data folder."""
    return request.getfixturevalue("postgres").new_database() if request.param == "postgresql" else None


@pytest.fixture
def upstream():
    server = Upstream()
    yield server
    server.close()


@pytest.fixture
def new_meter(tmp_path):
    made = []

    def make(database=None, data_dir=None):
        made.append(Meter(data_dir or tmp_path / f"data{len(made) or ''}", database))
        return made[-1]

    yield make
    for meter in made:
        meter.kill()
    for meter in made:
        assert not meter.process or "Traceback" not in meter.log, meter.log


@pytest.fixture
def meter(request, new_meter):
    """Not yet serving. It is on SQLite, unless the test also asks for `database`."""
    return new_meter(request.getfixturevalue("database") if "database" in request.fixturenames else None)


@pytest.fixture
def tap(meter, upstream):
    """`meter`, serving with default settings in front of `upstream`."""
    return meter.serve(upstream.url)


@pytest.fixture
def books(meter):
    """`meter`'s ledger, in this process."""
    opened = Books(meter.data_dir, meter.database)
    opened.ledger.prepare()
    yield opened
    opened.ledger.close()
