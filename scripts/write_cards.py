"""Generate `model_cards/` and the shipped ShapeWorld model's card from `results/`. No model weights are needed."""

import argparse
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING

from latentlang.data.shapeworld.builder import ShapeWorldConfig
from latentlang.hub.cards import render_model_card, render_shapeworld_card

REPOSITORY_ROOT = Path(__file__).parents[1]
# Each published model is the first seed of one system of the few-shot study.
SYSTEM_BY_MODEL = {
    "l3-vgg16": "L3",
    "retrieval-vgg16": "L3, L2 retrieval",
    "lsl-vgg16": "LSL",
    "meta-vgg16": "Meta",
    "l3-resnet18": "ResNet18",
    "retrieval-resnet18": "ResNet18, L2 retrieval",
}

type RunRecord = Mapping[str, Any]
type CardsByPath = dict[Path, str]


def _render_run_card(name: str, run: RunRecord, metrics: Mapping[str, Mapping[str, float]]) -> str:
    config = CONFIG_MAPPING[run["config"]["model_type"]].from_dict(dict(run["config"]))
    return render_model_card(
        name, config, run["facts"], metrics, "accuracy", run["recipe"], run["data"], run.get("changes")
    )


def load_published_runs(checkout: Path) -> dict[str, RunRecord]:
    systems = json.loads((checkout / "results/few-shot-paper.json").read_bytes())["systems"]
    return {name: systems[system]["runs"][0] for name, system in SYSTEM_BY_MODEL.items()}


def render_study_cards(checkout: Path) -> CardsByPath:
    cards = {name: _render_run_card(name, run, run["metrics"]) for name, run in load_published_runs(checkout).items()}
    cards["shapeworld"] = render_shapeworld_card(ShapeWorldConfig())
    return {checkout / f"model_cards/{name}.md": card for name, card in cards.items()}


def render_shipped_card(checkout: Path) -> CardsByPath:
    run = json.loads((checkout / "results/shapeworld-model.json").read_bytes())
    return {checkout / "src/latentlang/shapeworld_model/README.md": _render_run_card("relational", run, run["splits"])}


def write_cards(cards: CardsByPath) -> None:
    for path, card in cards.items():
        path.write_text(card, encoding="utf-8")


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    write_cards(render_shipped_card(REPOSITORY_ROOT))
    write_cards(render_study_cards(REPOSITORY_ROOT))


if __name__ == "__main__":
    main()
