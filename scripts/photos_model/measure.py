"""Run a study of photographs on several datasets, and merge their results into one file in results/."""

import argparse
import json
from pathlib import Path

from latentlang.studies.run import run_study

RESULTS_DIRECTORY = Path(__file__).parents[2] / "results"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=["find-photos", "few-shot-benchmark"])
    parser.add_argument("datasets", nargs="+", type=Path, metavar="FOLDER", help="each is reported under its base name")
    parser.add_argument("--runs", type=Path, default=Path("runs"))
    args = parser.parse_args()
    path = RESULTS_DIRECTORY / f"{args.study}.json"
    for directory in args.datasets:
        result = run_study(args.study, str(directory), args.runs / args.study / directory.name)
        results = json.loads(path.read_bytes()) if path.exists() else {}
        path.write_text(json.dumps(results | {directory.name: result}, indent=1) + "\n")


if __name__ == "__main__":
    main()
