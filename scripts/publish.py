"""Run the few-shot study, update `results/` and `model_cards/`, and push its models, the shipped ones and ShapeWorld.

Finished runs in the runs directory are reused, so an interrupted call resumes.
"""

import argparse
import shutil
from pathlib import Path

from write_cards import REPOSITORY_ROOT, load_published_runs, render_study_cards, write_cards

from latentlang import PHOTOS_MODEL, SHAPEWORLD_MODEL
from latentlang.hub.datasets import save_shapeworld
from latentlang.hub.push import push_directory
from latentlang.studies.run import run_study
from latentlang.utils.hub_upload import require_token
from latentlang.utils.manifest import stage_files


def build_artifacts(study: str, runs_directory: Path, checkout: Path) -> dict[str, Path]:
    """Return the directory of the dataset and of each model, by name."""
    study_directory = runs_directory / "study"
    run_study(study, None, study_directory)
    shutil.copyfile(study_directory / "results.json", checkout / "results/few-shot-paper.json")
    write_cards(render_study_cards(checkout))
    dataset_directory = runs_directory / "shapeworld"
    save_shapeworld(dataset_directory)

    directories = {"shapeworld": dataset_directory, "relational": Path(SHAPEWORLD_MODEL), "photos": Path(PHOTOS_MODEL)}
    for name, run in load_published_runs(checkout).items():
        directories[name] = runs_directory / name
        shutil.copytree(study_directory / "runs" / run["id"], directories[name], dirs_exist_ok=True)
        with stage_files(directories[name]) as staging_directory:
            shutil.copyfile(checkout / f"model_cards/{name}.md", staging_directory / "README.md")
    return directories


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("namespace", nargs="?", help="your Hub user or organisation; without one, nothing is pushed")
    parser.add_argument("--study", default="few-shot-paper", help="a YAML file whose base is few-shot-paper")
    parser.add_argument("--runs", type=Path, default=Path("runs/published"))
    parser.add_argument("--checkout", type=Path, default=REPOSITORY_ROOT, help="contains results/ and model_cards/")
    parser.add_argument("--public", action="store_true")
    args = parser.parse_args()
    if args.namespace:
        require_token(None)
    directories = build_artifacts(args.study, args.runs, args.checkout)
    if args.namespace:
        for name, directory in directories.items():
            print(push_directory(directory, f"{args.namespace}/latentlang-{name}", private=not args.public))


if __name__ == "__main__":
    main()
