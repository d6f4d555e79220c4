"""A data folder with its ledger and its prices: what a server or a command works on."""

from functools import cached_property
from pathlib import Path

from meter.errors import MeterError
from meter.ledger.database import Ledger, parse_url, sqlite_url
from meter.ledger.folder import DataFolder
from meter.pricing.table import PriceTable


class Books:
    def __init__(self, data_dir: Path | None, database: str | None = None, prices_file: Path | None = None) -> None:
        url = parse_url(database) if database else None
        self.folder = DataFolder(data_dir)
        self.ledger = Ledger(url or sqlite_url(self.folder.sqlite))
        self.prices_file, self._prices_are_servers = prices_file, False
        # As the folder's binding names it. Its own file has no name there, so that the folder can be moved.
        self.database = None if self.ledger.address == str(self.folder.sqlite) else self.ledger.address

    @classmethod
    def as_last_served(
        cls, data_dir: Path | None, database: str | None, prices_file: Path | None, needs_ledger: bool = True
    ) -> Books:
        """For commands: what is not given is as the folder's last server had it."""
        books = cls(data_dir, database, prices_file)
        if binding := books.folder.binding():
            if binding.database and needs_ledger and not database:
                raise MeterError(
                    f"the data folder {books.folder.path} was last served with the database at {binding.database}; "
                    "name it with --database or METER_DATABASE"
                )
            if binding.prices and not prices_file:
                books.prices_file, books._prices_are_servers = Path(binding.prices), True
        return books

    def with_servers_prices(self) -> Books:
        """For draining the journal, which a price file that is only being tried out must not affect."""
        binding = self.folder.binding()
        if binding is None or (binding.prices and not Path(binding.prices).exists()):
            return self
        served = Books(self.folder.path, None, Path(binding.prices) if binding.prices else None)
        served.ledger, served.database = self.ledger, self.database
        return served

    @cached_property
    def prices(self) -> PriceTable:
        if self._prices_are_servers and self.prices_file and not self.prices_file.exists():
            raise MeterError(f"{self.prices_file}, the price file of this folder's last server, is gone; give --prices")
        return PriceTable(self.prices_file)
