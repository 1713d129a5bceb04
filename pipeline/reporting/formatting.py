"""Text formatting of results, shared by the console summary, the HTML report and MLflow."""

import math
from collections import Counter
from collections.abc import Iterable

from fsl_models.plugins import abbreviate_backbone_name
from pipeline.evaluation.confidence_intervals import compute_wilson_bounds
from pipeline.schemas.result import (
    ModelEntry,
    PairedDifference,
    RunResult,
    ScoreSummary,
    SearchResultData,
    Verdict,
    get_metric_value,
    is_search_result,
)
from pipeline.schemas.trial import REFERENCE_TRIAL, TrialState
from search_spaces import ConfigValues, Space, format_value

WINNER_COLOR, REFERENCE_COLOR = "#1d4ed8", "#c2410c"
CONTAMINATED_SUFFIX = " [contaminated]"

_VERDICT_SENTENCES: dict[Verdict, str] = {
    "better": "The winner is better, beyond the variation over {sources}.",
    "worse": "The winner tests worse, beyond the variation over {sources}.",
    "within_noise": "The difference is within noise: its 95% interval includes zero.",
    "unconfirmed": "Other training seeds might undo the difference: --final-seeds 3 tests that.",
    "too_few_classes": "There are too few test classes to estimate the variation over classes.",
}
_SIGNIFICANCE_SUFFIXES: dict[Verdict, str] = {
    "better": ": a significant gain",
    "worse": ": keep the reference",
    "within_noise": ", which is within noise",
    "unconfirmed": ", with one training seed",
    "too_few_classes": ", on too few classes to test significance",
}


def is_closed_set(result: RunResult) -> bool:
    """Return whether the run used the closed-set protocol."""
    return result["protocol"] == "closed set"


def get_tested_reference(result: SearchResultData) -> ModelEntry | None:
    """Return the reference's entry, or None if the reference won or produced no model."""
    return None if result["best"]["number"] == REFERENCE_TRIAL else result["reference"]


def get_tested_models(result: SearchResultData) -> dict[str, ModelEntry]:
    """Return each distinct model that a search tested, by role. The first is the saved one."""
    models: dict[str, ModelEntry | None] = {"Winner": result["best"]}
    if winning_trial := result.get("winning_trial"):
        models = {"Final": result["best"], "Winner": winning_trial}
    models["Reference"] = get_tested_reference(result)
    return {role: entry for role, entry in models.items() if entry}


def format_tested_model(entry: ModelEntry, result: SearchResultData) -> str:
    """Format a test score, with the training length if the tested models differ in that."""
    episodes = f" after {entry['config']['train.episodes']:,} episodes"
    return format_test_score(entry) + (episodes if result.get("winning_trial") else "")


def format_task(score: ScoreSummary) -> str:
    """Describe what `score` was measured on, such as `5-way 1-shot, 600 test episodes`."""
    if "folds" in score:
        images = f"{score['images']:,} held-out photos"
        if (group_count := score.get("groups", score["images"])) < score["images"]:
            images += f", {group_count:,} of them distinct,"
        folds = "nested folds" if score["split"] == "nested" else "folds"
        return f"{score['way']} classes, {images} in {score['folds']} {folds}"
    return (
        f"{score['way']}-way {score['shot']}-shot, {score['episodes']:,} {score['split']} episodes"
    )


def format_protocol(result: RunResult) -> str:
    """Return a line that names the protocol and the test task."""
    return f"Protocol: {result['protocol']} ({format_task(result['best']['test'])})"


def get_metric_name(score: ScoreSummary) -> str:
    """Return `balanced accuracy` or `accuracy`, whichever is reported for `score`."""
    return score.get("metric", "accuracy").replace("_", " ")


def format_interval(score: ScoreSummary, *, over_classes: bool = False) -> str:
    """Format a 95% interval of `score`: `±0.36` or, if it is asymmetric, `83.89 to 100.00`.

    Args:
        score: A score under either protocol.
        over_classes: Use `class_ci95` instead of `ci95`. The result is empty if there is none.
    """
    half_width = score.get("class_ci95") if over_classes else score["ci95"]
    if half_width is None:
        return ""
    if "images" in score:
        # Release 0.1 did not store the bounds.
        low, high = score.get("interval") or compute_wilson_bounds(
            score["accuracy"], score["images"]
        )
    else:
        # Rounded as they are printed, so that the printed values never add up to over 100.
        accuracy, half_width = round(score["accuracy"], 2), round(half_width, 2)
        low, high = accuracy - half_width, accuracy + half_width
        if low >= 0 and high <= 100:
            return f"±{half_width:.2f}"
    return f"{max(low, 0):.2f} to {min(high, 100):.2f}"


def format_score(score: ScoreSummary) -> str:
    """Format the reported value of `score` with its intervals.

    Examples: `91.84% ±0.36 (±1.93 over classes)`, `95.00% (95% CI 76.39 to 99.11)`.
    """
    text = f"{get_metric_value(score):.2f}%"
    if score.get("metric") == "balanced_accuracy":
        text += " balanced accuracy"
    details = []
    if (interval := format_interval(score)).startswith("±"):
        text += f" {interval}"
    else:
        details.append(f"95% CI {interval}")
    if class_interval := format_interval(score, over_classes=True):
        details.append(f"{class_interval} over classes")
    return f"{text} ({', '.join(details)})" if details else text


def format_test_score(entry: ModelEntry) -> str:
    """Format a model's test score, followed by the contamination suffix if that applies."""
    return format_score(entry["test"]) + (CONTAMINATED_SUFFIX if entry["contaminated"] else "")


def compute_combined_ci95(difference: PairedDifference) -> float:
    """Return the half-width of `difference` over the data and, if measured, the training seeds."""
    return math.hypot(difference["class_ci95"] or difference["ci95"], difference["seed_ci95"] or 0)


def format_difference(difference: PairedDifference) -> str:
    """Format a paired difference with its combined interval, such as `+0.31 ±1.20`."""
    return f"{difference['mean']:+.2f} ±{compute_combined_ci95(difference):.2f}"


def _format_difference_intervals(difference: PairedDifference) -> str:
    half_widths = {"classes": difference["class_ci95"], "seeds": difference["seed_ci95"]}
    details = [
        f"±{half_width:.2f} over {source}"
        for source, half_width in half_widths.items()
        if half_width is not None
    ]
    return f"±{difference['ci95']:.2f}" + (f" ({', '.join(details)})" if details else "")


def format_verdict(result: SearchResultData) -> str:
    """Return a sentence on whether the winner differs significantly from the reference."""
    if len(result["trials"]) == 1:
        return "Only the reference ran, so there is nothing to compare it with."
    if result["best"]["number"] == REFERENCE_TRIAL:
        if result["finalists"][0].get("log_loss") is not None:
            return "No trial had a lower cross-validated log loss than the reference."
        scores = [finalist["score"] for finalist in result["finalists"]]
        qualifier = " significantly" if max(scores) > scores[0] else ""
        return f"No trial{qualifier} beat the reference in the final validation."
    if (difference := result["difference"]) is None:
        return "The reference produced no model, so there is nothing to compare the winner with."
    sources = "photos" if is_closed_set(result) else "classes"
    sources += "" if difference["seed_ci95"] is None else " and training seeds"
    return _VERDICT_SENTENCES[difference["verdict"]].format(sources=sources)


def format_comparison(result: SearchResultData) -> str:
    """Return the paired difference from the reference, if there is one, and then the verdict."""
    if (difference := result["difference"]) is None:
        return format_verdict(result)
    qualifier = ", averaged over seeds" if result["final_seeds"] > 1 else ""
    intervals = _format_difference_intervals(difference)
    return (
        f"Winner minus reference{qualifier}: {difference['mean']:+.2f} {intervals}. "
        f"{format_verdict(result)}"
    )


def format_headline(result: SearchResultData) -> str:
    """Return a title that gives the winner, its margin and the significance, without intervals."""
    winner_number, difference = result["best"]["number"], result["difference"]
    if len(result["trials"]) == 1:
        return "One configuration was trained"
    if winner_number == REFERENCE_TRIAL:
        return "The reference won: the search found nothing better"
    if difference is None:
        return f"Trial {winner_number} won, with no reference to compare"
    direction = "above" if difference["mean"] >= 0 else "below"
    return (
        f"Trial {winner_number} won on validation, and tests {abs(difference['mean']):.2f} points "
        f"{direction} the reference{_SIGNIFICANCE_SUFFIXES[difference['verdict']]}"
    )


def get_warnings(result: RunResult) -> list[str]:
    """Return the distinct warnings about contamination and repeated test evaluations."""
    entries = [result["best"], result["reference"] if is_search_result(result) else None]
    warnings = [entry["contaminated"] for entry in entries if entry and entry["contaminated"]]
    if (evaluation_count := result["test_looks"]) > 1:
        warnings.append(
            f"The test data has now been scored {evaluation_count} times. Selecting the best of "
            "those scores would overestimate the accuracy."
        )
    return list(dict.fromkeys(warnings))


def format_short_value(value: object) -> str:
    """Format a configuration value compactly: floats are rounded, and lists have no spaces."""
    if isinstance(value, list):
        return "[" + ",".join(f"{item:.2f}" for item in value) + "]"
    return f"{value:.3g}" if isinstance(value, float) else format_value(value)


def abbreviate_keys(keys: Iterable[str]) -> dict[str, str]:
    """Map each key to its last component (`train.lr` to `lr`), unless that is ambiguous."""
    abbreviations = {key: key.rpartition(".")[2] for key in keys}
    counts = Counter(abbreviations.values())
    return {key: name if counts[name] == 1 else key for key, name in abbreviations.items()}


def get_active_parameters(config: ConfigValues, space: Space) -> dict[str, str]:
    """Map each searched key whose `when` condition `config` meets to its formatted value."""
    values = {
        key: format_short_value(config[key])
        for key, parameter in space.parameters.items()
        if parameter.is_active(config)
    }
    if "model.backbone" in values:
        short_names = list(map(abbreviate_backbone_name, space.parameters["model.backbone"].values))
        if len(set(short_names)) == len(short_names):
            values["model.backbone"] = abbreviate_backbone_name(config["model.backbone"])
    return values


def format_parameters(config: ConfigValues, space: Space) -> str:
    """Format the active searched keys of `config`, such as `prototypes=30 lr=0.002`."""
    names = abbreviate_keys(space.parameters)
    parameters = get_active_parameters(config, space)
    return " ".join(f"{names[key]}={value}" for key, value in parameters.items())


def format_state(state: str) -> str:
    """Format a stored trial state or verdict for display: `timed_out` becomes `timed out`."""
    return state.replace("_", " ")


def format_state_counts(result: SearchResultData) -> str:
    """Format the number of trials in each state, such as `3 complete, 1 stopped`."""
    counts = Counter(trial["state"] for trial in result["trials"])
    return ", ".join(
        f"{counts[state]} {format_state(state)}" for state in TrialState if counts[state]
    )
