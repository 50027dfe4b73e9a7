"""`qmtl compare`."""

import argparse
from pathlib import Path

from qmtl import compare
from qmtl.report.tables import write_csv
from qmtl.studies.comparison import Difference


def compare_command(arguments: list[str]) -> None:
    description = "The first run's scores minus each other's, with 95% intervals, on the items that they share."
    parser = argparse.ArgumentParser("qmtl compare", description=description)
    parser.add_argument("runs", nargs="+", metavar="RUN", help="two or more finished runs")
    parser.add_argument("--split", choices=["val", "test"], help="by default test, if every run has it")
    parser.add_argument("--csv", type=Path, metavar="FILE", help="write the numbers there too")
    options = parser.parse_intermixed_args(arguments)
    comparison = compare(*options.runs, split=options.split)
    if options.csv:
        write_csv(options.csv, Difference._fields, comparison.differences)
    print(comparison)
