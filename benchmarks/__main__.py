"""`python -m benchmarks [ledger] [OPTION]...` measures the relay, or the ledger."""

import sys

if sys.argv[1:2] == ["ledger"]:
    from benchmarks import ledger

    ledger.main(sys.argv[2:])
else:
    from benchmarks import relay

    relay.main(sys.argv[1:])
