"""How often the incompatibility verdict is "helps", on fresh planted data: not a timing, but too slow for the tests."""

from benchmarks.common import scratch
from qmtl import console
from qmtl.cli.study import parse_study
from qmtl.studies.results import Results
from tests.made_up import planted_table

REPEATS = 10


def helps(seed, twins, dim):
    flags = planted_table(scratch() / "table.csv", seed, twins)
    study = parse_study(
        [*flags, "--incompatibility", f"--dims={dim}", f"--seed_everything={10 * seed}", f"--out={scratch()}"]
    )
    with console.quiet():
        study.run()
    return Results.of(study).verdicts[0].helps


def main():
    for twins, dim in ((False, 2), (True, 2), (True, 64)):
        count = sum(helps(seed, twins, dim) for seed in range(1, REPEATS + 1))
        print(f"{'twin' if twins else 'independent'} labels, d = {dim}: helps in {count} of {REPEATS}", flush=True)
