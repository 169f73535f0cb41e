"""Each committed card equals the one that `scripts/write_cards.py` renders from the committed results."""

import json
import runpy
from pathlib import Path
from types import SimpleNamespace

import latentlang
from latentlang.data.shapeworld.episodes import SPLIT_SIZES
from latentlang.models.auto import load_model

ROOT = Path(__file__).parents[2]
script = SimpleNamespace(**runpy.run_path(str(ROOT / "scripts/write_cards.py")))


def test_study_and_dataset_cards_match_committed_results():
    committed_cards = {path: path.read_text(encoding="utf-8") for path in (ROOT / "model_cards").iterdir()}
    assert committed_cards == script.render_study_cards(ROOT)
    for run in script.load_published_runs(ROOT).values():  # The runs must have used the published dataset.
        assert run["data"] is None
        assert all(metrics["samples"] == SPLIT_SIZES[split] for split, metrics in run["metrics"].items())


def test_bundled_model_card_matches_committed_results():
    [(path, card)] = script.render_shipped_card(ROOT).items()
    assert path.read_text(encoding="utf-8") == card
    run, (model, _) = json.loads((ROOT / "results/shapeworld-model.json").read_bytes()), load_model(path.parent)
    assert path.parent == Path(latentlang.SHAPEWORLD_MODEL)
    assert run["facts"]["parameters"] == model.num_parameters()
    card_keys = {*model.config.get_setting_names(), *model.config.derived_fields}
    card_keys.discard("format_version")  # Loading upgrades it.
    assert {key: run["config"][key] for key in card_keys} == {key: getattr(model.config, key) for key in card_keys}
