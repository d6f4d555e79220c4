"""Errors that are told to the user in one line, with no traceback."""


class MeterError(Exception):
    """Something the user can put right; the message says what."""


class BadInput(MeterError):
    """A bad value, with the name of the option or parameter that carried it."""

    def __init__(self, name: str, problem: str) -> None:
        super().__init__(f"{name}: {problem}")
        self.name = name
        self.problem = problem


class NotFound(MeterError):
    """Nothing goes by the name or id that was given."""
