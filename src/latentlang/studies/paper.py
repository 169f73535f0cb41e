"""Reproduction of a few-shot paper: train its systems, fill in its tables, and test each of its claims."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Literal, Self, override

import numpy as np
import torch
from pydantic import Field, model_validator
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from latentlang.evaluation.evaluate import predict_split
from latentlang.hub.cards import build_card_record
from latentlang.metrics.comparison import ComparisonOutcome, classify_difference
from latentlang.metrics.descriptions import Bleu
from latentlang.metrics.intervals import Z_95
from latentlang.models.few_shot.inputs import support_mean
from latentlang.reports.html_report import ReportCell, ReportSection, format_percent, render_report
from latentlang.training.recipes import Recipe
from latentlang.training.run import TrainingRun

from .base import DatasetSplits, ResultDict, StudyRunner, StudySettings, SystemSpec
from .few_shot import (
    FewShotStudy,
    compute_accuracy_difference,
    compute_correctness,
    concatenate_predictions,
    concatenate_test_column,
    format_difference,
    get_test_concepts,
    load_episode_splits,
    summarize_accuracy,
)

_CLAIM_HOLDS = "holds"
_CLAIM_FAILS = "fails"
_CLAIM_INCONCLUSIVE = "within error"
_CLAIM_STATUS_BY_OUTCOME = {
    ComparisonOutcome.BETTER: _CLAIM_HOLDS,
    ComparisonOutcome.WORSE: _CLAIM_FAILS,
    ComparisonOutcome.INCONCLUSIVE: _CLAIM_INCONCLUSIVE,
}
_DRIFT_THRESHOLD = 0.8  # a score has drifted if it has the same sign for this fraction of the queries
_SIGN_MEASUREMENT_COUNT = 5  # evenly spaced over training
_EXAMPLE_DESCRIPTION_COUNT = 5
_BLEU_BLOCK_COUNT = 20  # the interval of BLEU is estimated from its variance over this many blocks of test episodes
_REPORTED_RUN_KEYS = ("id", "recipe", "changes", "metrics", "data", "facts", "config")


class PaperSystemSpec(SystemSpec):
    """A system of the paper. It either trains a `recipe` or reuses the `weights` of another system.

    Args:
        recipe: The recipe to train. Empty if `weights` is set.
        weights: Name of the system whose trained model is evaluated again, with `settings` applied.
        oracle: Whether the model is evaluated with the ground-truth descriptions.
        least_seeds: Minimum number of seeds for this system, if the study has fewer.
    """

    recipe: str = ""
    weights: str | None = None
    oracle: bool = False
    least_seeds: int = 1


class PaperTableSpec(StudySettings):
    """A table of the paper.

    Args:
        title: Heading in the report.
        rows: The published value in percent for each system, or None if the paper has none.
        metric: The metric that the table reports.
        chart: Whether to add a bar chart.
    """

    title: str
    rows: dict[str, float | None]
    metric: Literal["accuracy", "bleu_1", "bleu_2"] = "accuracy"
    chart: bool = False


class ClaimSpec(StudySettings):
    """A claim of the paper, and the comparisons that must all hold to support it.

    Args:
        claim: The claim in words.
        leads: Pairs of systems in which the first must be more accurate.
        matches: Pairs in which the first must be non-inferior to the second, within the study's `margin`.
        drifts: Whether the two scores of sum fusion must drift to opposite signs.
    """

    claim: str
    leads: list[tuple[str, str]] = Field(default_factory=list)
    matches: list[tuple[str, str]] = Field(default_factory=list)
    drifts: bool = False


class ScoreSignSpec(StudySettings):
    """The paper's Table 7: how often each of the two scores of sum fusion is positive, during training.

    Args:
        system: Name of a system with `fusion="sum"`.
        image: The published fractions of queries with a positive image score.
        description: The published fractions of queries with a positive description score.
    """

    system: str
    image: list[float]
    description: list[float]


class PaperStudy(FewShotStudy):
    """Trains the systems of a few-shot paper, and compares the results with its tables and claims.

    Args:
        systems: The systems by name. The first is the baseline, whose between-seed variance is used for every system
            that has only one seed.
        tables: The tables to reproduce.
        claims: The claims to test.
        signs: The system and the published values of Table 7.
        examples_from: Name of the system whose descriptions the report shows.
        margin: Non-inferiority margin, as a difference in accuracy.
    """

    systems: dict[str, PaperSystemSpec] = Field(min_length=1)
    tables: list[PaperTableSpec]
    claims: list[ClaimSpec]
    signs: ScoreSignSpec
    examples_from: str
    margin: float = 0.02

    @model_validator(mode="after")
    def _validate_systems(self) -> Self:
        """Return the study if all systems and references to them are valid, so that errors precede any training."""
        recipes = {name: self.resolve_recipe(system) for name, system in self.systems.items() if system.recipe}
        generates_descriptions = {}
        for name, system in self.systems.items():
            if bool(system.recipe) == (system.weights in recipes):
                raise ValueError(f"{name}: set either `recipe`, or `weights` to the name of a system with a recipe")
            recipe_values = recipes[system.weights or name] | system.settings
            generates_descriptions[name] = Recipe.from_values(recipe_values).create_config().speaks
            if system.oracle and (not generates_descriptions[name] or (system.weights and system.settings)):
                raise ValueError(
                    f"{name}: `oracle` requires a model that accepts descriptions, "
                    "and cannot be combined with both `weights` and `settings`"
                )

        for name in self._list_referenced_systems():
            if name not in self.systems:
                raise ValueError(f"there is no system named {name!r}")
        bleu_tables = [table for table in self.tables if table.metric != "accuracy"]
        for name in [self.examples_from, *(name for table in bleu_tables for name in table.rows)]:
            if not generates_descriptions[name]:
                raise ValueError(f"{name} generates no descriptions, which `examples_from` and BLEU tables require")
        if recipes.get(self.signs.system, {}).get("fusion") != "sum":
            raise ValueError(f"`signs` requires a trained system with fusion='sum', got {self.signs.system!r}")
        return self

    def _list_referenced_systems(self) -> list[str]:
        names = [self.examples_from]
        for table in self.tables:
            names += table.rows
        for claim in self.claims:
            names += [name for pair in claim.leads + claim.matches for name in pair]
        return names

    @override
    def run(self, runner: StudyRunner) -> tuple[ResultDict, str]:
        splits = load_episode_splits(runner)
        trained_runs = {
            name: self._train_system(name, runner, splits) for name, system in self.systems.items() if system.recipe
        }
        runs_by_system = {}
        for name, system in self.systems.items():
            if system.weights:
                runs_by_system[name] = self._evaluate_derived_system(name, trained_runs[system.weights], runner, splits)
            else:
                runs_by_system[name] = trained_runs[name]
        results = self._compare_systems(runs_by_system, splits)
        title = "The few-shot paper, reproduced"
        return results, render_report(title, title, results["summary"], build_paper_sections(results))

    def _train_system(self, name: str, runner: StudyRunner, splits: DatasetSplits) -> list[ResultDict]:
        """Return one run per seed, with additional seeds if the study has fewer than the system's `least_seeds`."""
        system = self.systems[name]
        recipe_values = self.resolve_recipe(system)
        extra_seeds = [seed for seed in range(1, system.least_seeds + 1) if seed not in self.seeds]
        seeds = [*self.seeds, *extra_seeds][: max(len(self.seeds), system.least_seeds)]
        callback_factories = [_ScoreSignCallback] if recipe_values.get("fusion") == "sum" else []
        return [
            runner.train_recipe(
                name, recipe_values | {"seed": seed}, splits, _collect_diagnostics, callback_factories, keep_model=True
            )
            for seed in seeds
        ]

    def _evaluate_derived_system(
        self, name: str, parent_runs: list[ResultDict], runner: StudyRunner, splits: DatasetSplits
    ) -> list[ResultDict]:
        """Return the results of the models of `parent_runs` with the system's `settings`, without further training."""
        settings = self.systems[name].settings
        if not settings:
            return parent_runs
        overrides = settings | {"max_steps": 0}
        runs = []
        for parent_run in parent_runs:
            run = runner.train_recipe(
                name, overrides, splits, _collect_card_record, keep_model=True, parent_run_id=parent_run["id"]
            )
            runs.append(run | {"recipe": parent_run["recipe"], "changes": settings})
        return runs

    def _compare_systems(self, runs_by_system: Mapping[str, list[ResultDict]], splits: DatasetSplits) -> ResultDict:
        references = concatenate_test_column(splits, "description")
        concepts = get_test_concepts(splits)
        correctness: dict[str, np.ndarray] = {}
        system_results: dict[str, ResultDict] = {}
        for name, runs in runs_by_system.items():
            predictions_key = "oracle" if self.systems[name].oracle else "predictions"
            correctness[name] = compute_correctness(runs, splits, predictions_key)
            descriptions_by_run = [concatenate_predictions(run[predictions_key], "description") for run in runs]
            system_results[name] = {
                "accuracy": summarize_accuracy(correctness[name], concepts),
                "runs": [_select_reported_fields(run) for run in runs],
                **_compute_description_metrics(descriptions_by_run, references),
            }

        baseline_accuracies = next(iter(correctness.values())).mean(1)
        seed_std = float(baseline_accuracies.std(ddof=1)) if len(baseline_accuracies) > 1 else 0.0
        sign_history = runs_by_system[self.signs.system][0]["signs"]
        claims = [self._evaluate_claim(claim, correctness, concepts, sign_history) for claim in self.claims]
        status_counts = Counter(claim["verdict"] for claim in claims)
        tally = ", ".join(f"{status} {status_counts[status]}" for status in _CLAIM_STATUS_BY_OUTCOME.values())
        summary = (
            f"Of the paper's {len(claims)} claims, on {len(references):,} test episodes: {tally}. Between "
            f"{len(baseline_accuracies)} seeds, the baseline's standard deviation is {100 * seed_std:.1f} points."
        )
        examples = _sample_description_pairs(runs_by_system[self.examples_from][0], references)
        return {
            "summary": summary,
            "claims": claims,
            "margin": self.margin,
            "seed_spread": seed_std,
            "tables": [table.model_dump() for table in self.tables],
            "signs": self.signs.model_dump() | {"ours": sign_history},
            "examples": {"system": self.examples_from, "ours": examples},
            "systems": system_results,
        }

    def _evaluate_claim(
        self,
        claim: ClaimSpec,
        correctness: Mapping[str, np.ndarray],
        concepts: list[str] | None,
        sign_history: list[ResultDict],
    ) -> ResultDict:
        comparisons: list[ResultDict] = []
        for kind, pairs, margin in (("leads", claim.leads, 0), ("matches", claim.matches, self.margin)):
            for first, second in pairs:
                has_same_weights = (self.systems[first].weights or first) == (self.systems[second].weights or second)
                baseline = None if has_same_weights else next(iter(correctness.values()))
                difference = compute_accuracy_difference(correctness[first], correctness[second], baseline, concepts)
                status = evaluate_difference_claim(difference, margin)
                comparisons.append(
                    {"first": first, "second": second, "kind": kind, "lead": difference, "verdict": status}
                )
        statuses = [comparison["verdict"] for comparison in comparisons]
        if claim.drifts:
            statuses.append(evaluate_drift_claim(sign_history[-1]))
        return {"claim": claim.claim, "verdict": combine_claim_statuses(statuses), "parts": comparisons}


def evaluate_difference_claim(difference: Mapping[str, float], margin: float = 0) -> str:
    """Test the claim that one system is more accurate than another, or non-inferior to it.

    Args:
        difference: A result of `compute_accuracy_difference`.
        margin: Non-inferiority margin. With 0, the claim is superiority.

    Returns:
        "holds", "fails", or "within error" if the interval contains `-margin`.
    """
    return _CLAIM_STATUS_BY_OUTCOME[classify_difference(difference, margin)]


def evaluate_drift_claim(positive_rates: Mapping[str, float]) -> str:
    """Test the claim that one score of sum fusion is almost always positive, and the other almost always negative.

    Args:
        positive_rates: The fraction of queries with a positive score, for the keys "image" and "description".

    Returns:
        "holds" or "fails".
    """
    lower_rate, higher_rate = sorted((positive_rates["image"], positive_rates["description"]))
    return _CLAIM_HOLDS if min(higher_rate, 1 - lower_rate) >= _DRIFT_THRESHOLD else _CLAIM_FAILS


def combine_claim_statuses(statuses: Iterable[str]) -> str:
    """Compute the status of a claim that consists of several comparisons.

    Args:
        statuses: The status of each comparison.

    Returns:
        The worst status, in the order "fails", "within error", "holds".
    """
    return min(statuses, key=[_CLAIM_FAILS, _CLAIM_INCONCLUSIVE, _CLAIM_HOLDS].index)


class _ScoreSignCallback(TrainerCallback):
    """Logs the fraction of validation queries for which each score of sum fusion is positive.

    The entries go to `TrainerState.log_history`, which is part of a checkpoint, so a resumed run keeps them.
    """

    def __init__(self, run: TrainingRun) -> None:
        self.trainer = run.trainer

    @override
    @torch.no_grad()
    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        step = state.global_step
        current_interval = step * _SIGN_MEASUREMENT_COUNT // state.max_steps
        previous_interval = (step - 1) * _SIGN_MEASUREMENT_COUNT // state.max_steps
        if current_interval == previous_interval:
            return
        model = self.trainer.model
        model.eval()
        scores: dict[str, list[torch.Tensor]] = {"image": [], "description": []}
        for split in self.trainer.validation_splits.values():
            episodes = replace(split.encoded_data, input_ids=None).to(model.device)
            embeddings = model.represent(episodes.features)
            prototypes = support_mean(embeddings, episodes.support)
            image_scores = model.compute_logits(prototypes[:, None], embeddings[episodes.query])[:, 0]
            scores["image"].append(image_scores)
            scores["description"].append(model.predict_episodes(episodes).logits - image_scores)
        positive_rates = {name: float((torch.cat(batches) > 0).float().mean()) for name, batches in scores.items()}
        state.log_history.append({"step": step, "signs": {"progress": step / state.max_steps, **positive_rates}})


def _collect_card_record(run: TrainingRun) -> ResultDict:
    card_fields = run.trainer.card_fields  # their recipe contains no local paths
    return build_card_record(run.trainer.model, card_fields["recipe"], card_fields["dataset_name"])


def _collect_diagnostics(run: TrainingRun) -> ResultDict:
    """Return the model card's record, the log of `_ScoreSignCallback`, and the oracle's predictions if applicable."""
    diagnostics = _collect_card_record(run)
    diagnostics["signs"] = [entry["signs"] for entry in run.trainer.state.log_history if "signs" in entry]
    if run.trainer.model.config.speaks:
        diagnostics["oracle"] = {name: predict_split(split, oracle=True) for name, split in run.test_splits.items()}
    return diagnostics


def _select_reported_fields(run: ResultDict) -> ResultDict:
    return {key: run[key] for key in _REPORTED_RUN_KEYS if key in run}


def _sample_description_pairs(run: ResultDict, references: list[str]) -> list[list[str]]:
    """Return the reference and the generated description of a fixed random sample of test episodes."""
    descriptions = concatenate_predictions(run["predictions"], "description")
    indices = np.random.default_rng(0).permutation(len(references))[:_EXAMPLE_DESCRIPTION_COUNT]
    return [[references[index], descriptions[index] or ""] for index in indices]


def _compute_description_metrics(descriptions_by_run: list[list[str | None]], references: list[str]) -> ResultDict:
    """Return BLEU and the number of distinct descriptions, or nothing for a system that generates none."""
    if not any(descriptions_by_run[0]):
        return {}
    predictions_by_run = [[description or "" for description in descriptions] for descriptions in descriptions_by_run]
    return _compute_bleu(predictions_by_run, references) | {"distinct_descriptions": len(set(predictions_by_run[0]))}


def _compute_bleu(predictions_by_run: list[list[str]], references: list[str]) -> ResultDict:
    """Return BLEU-1 and BLEU-2, averaged over runs, with 95% intervals."""

    def compute_mean_scores(rows: slice) -> np.ndarray:
        scores = [
            Bleu().compute(predictions=predictions[rows], references=references[rows])
            for predictions in predictions_by_run
        ]
        return np.mean([[score["bleu_1"], score["bleu_2"]] for score in scores], 0)

    block_count = min(_BLEU_BLOCK_COUNT, len(references))
    block_scores = [compute_mean_scores(slice(start, None, block_count)) for start in range(block_count)]
    half_widths = (Z_95 * np.std(block_scores, 0) / block_count**0.5).tolist()
    mean_scores = compute_mean_scores(slice(None)).tolist()
    return {
        name: {"value": score, "low": score - half_width, "high": score + half_width}
        for name, score, half_width in zip(("bleu_1", "bleu_2"), mean_scores, half_widths, strict=True)
    }


def build_paper_sections(results: ResultDict) -> list[ReportSection]:
    """Build the report of a reproduced paper.

    Args:
        results: The results of `PaperStudy.run`.

    Returns:
        The claims, the paper's tables with the published and the measured values, and example descriptions.
    """
    examples = results["examples"]
    examples_note = f"From {examples['system']}, for test episodes drawn at random."
    return [
        _build_claims_section(results),
        *(_build_table_section(table, results["systems"]) for table in results["tables"]),
        _build_score_sign_section(results["signs"]),
        ReportSection("Appendix: proposed descriptions", examples_note, ["True", "Proposed"], examples["ours"]),
    ]


def _build_claims_section(results: ResultDict) -> ReportSection:
    rows: list[list[ReportCell]] = []
    for claim in results["claims"]:
        comparison_rows = []
        for comparison in claim["parts"]:
            label = f"{comparison['first']} − {comparison['second']}"
            comparison_rows.append([label, format_difference(comparison["lead"]), comparison["verdict"]])
        # A claim without comparisons is about drift.
        first_row, *other_rows = comparison_rows or [["Table 7, last column", "", claim["verdict"]]]
        rows.append([claim["claim"], claim["verdict"], *first_row])
        rows.extend(["", "", *row] for row in other_rows)
    note = (
        "A lead's 95% interval covers the draw of the test episodes and the spread between seeds, for which a "
        "system with one seed borrows the baseline's. Systems with the same weights borrow none. "
        f"To match, or not to be helped, is to trail by less than {format_percent(results['margin'])} points. "
        "A claim is as weak as its weakest comparison."
    )
    return ReportSection("Claims", note, ["Claim", "Verdict", "Comparison", "Lead, in points", ""], rows)


def _build_table_section(table: ResultDict, system_results: Mapping[str, ResultDict]) -> ReportSection:
    rows: list[list[ReportCell]] = []
    bars = {}
    for name, published_value in table["rows"].items():
        score = system_results[name][table["metric"]]
        seed_scores = score.get("by_seed", [])
        rows.append(
            [
                name,
                "" if published_value is None else f"{published_value:.1f}",
                format_percent(score["value"]),
                f"{format_percent(score['low'])} to {format_percent(score['high'])}",
                ", ".join(map(format_percent, seed_scores)) if len(seed_scores) > 1 else "",
            ]
        )
        bars[name] = {"ours": 100 * score["value"], "paper": published_value}
    header = ["System", "Paper", "Ours", "95% interval", "Each seed"]
    if not any(row[-1] for row in rows):
        header = header[:-1]
        rows = [row[:-1] for row in rows]
    return ReportSection(table["title"], "", header, rows, bars=bars if table["chart"] else {})


def _build_score_sign_section(signs: ResultDict) -> ReportSection:
    history = signs["ours"]
    rows: list[list[ReportCell]] = []
    for score_name in ("image", "description"):
        rates_by_source = {"paper": signs[score_name], "ours": [entry[score_name] for entry in history]}
        for source, rates in rates_by_source.items():
            rows.append([f"{score_name} score, {source}", *(f"{rate:.2f}" for rate in rates[-len(history) :])])
    return ReportSection(
        "Table 7: the signs of the fused scores",
        f"The share of validation queries to which each part of “{signs['system']}” gives a positive score.",
        ["Training done", *(f"{entry['progress']:.0%}" for entry in history)],
        rows,
    )
