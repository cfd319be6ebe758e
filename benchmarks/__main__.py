"""Time shardflow beside other loaders, check that they all deliver the same, and print the ratios."""

import argparse
import signal
import sys
from pathlib import Path

from benchmarks import report
from benchmarks.isolation import enter_namespace
from benchmarks.measure import Measurement, Settings
from benchmarks.rows import ROWS
from benchmarks.store import Store
from benchmarks.team import ROOT


def parse_arguments() -> argparse.Namespace:
    listing = "rows:\n" + "\n".join(f"  {code:4} {row.title}" for code, row in ROWS.items())
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog=listing,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("rows", nargs="*", type=str.upper, metavar="ROW", help="default: all")
    parser.add_argument("--scale", type=float, default=1.0, help="size of the data, against the standard (default 1)")
    parser.add_argument("--seed", type=int, default=0, help="of the data and the shuffles (default 0)")
    parser.add_argument("--runs", type=int, default=3, help="timed runs of each contender (default 3)")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="only the peers whose name holds one of these words")
    parser.add_argument("--thorough", action="store_true", help="give slow peers all the runs and all the data")
    parser.add_argument("--data", type=Path, default=ROOT / ".tools/bench-data", help="where generated data is kept")
    parser.add_argument("--write", action="store_true", help="replace the results in docs/benchmarks.md")
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - set(ROWS):
        parser.error(f"no row {', '.join(sorted(unknown))}; the rows are {', '.join(ROWS)}")
    if arguments.scale <= 0 or arguments.runs < 1 or arguments.seed < 0:
        parser.error("--scale and --runs must be positive, and --seed not negative")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    enter_namespace()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that contenders and their files are cleared away
    settings = Settings(arguments.data.resolve(), arguments.seed, arguments.scale, arguments.runs, arguments.thorough)
    words = [word.lower() for word in arguments.only or [""]]
    measured = []
    with Store() as store:
        for row in map(ROWS.__getitem__, arguments.rows or ROWS):
            entries = [each for each in row.entries if each.is_ours or any(word in each.name.lower() for word in words)]
            results = Measurement(row, settings, store).of(entries)
            measured.append((row, results))
            print(report.measurements(row, results), end="\n\n", flush=True)
    print(report.targets(measured))
    if arguments.write:
        report.write_page(measured, settings)
    return any(result.fault for _, results in measured for result in results.values())


if __name__ == "__main__":
    sys.exit(main())
