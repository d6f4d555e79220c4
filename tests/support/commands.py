"""Commands run in this process, which saves the second that a new one costs."""

import os

from click.testing import CliRunner

from meter.cli import main


def run(meter, *arguments, input=None, status=0):
    env = dict.fromkeys(os.environ) | meter.env()
    result = CliRunner().invoke(main, list(map(str, arguments)), input, env, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result
