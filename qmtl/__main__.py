"""The `qmtl` program."""

import sys

from qmtl import interrupts


def run() -> None:
    interrupts.listen()  # before the slow imports, during which a signal would otherwise be fatal
    from qmtl.cli import main

    interrupts.leave(main(sys.argv[1:]))


if __name__ == "__main__":
    run()
