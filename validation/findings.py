"""The built-in experiments' published ratios of times, beside the model's."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import lab
from lab.analysis.claims import reproductions
from lab.analysis.sheet import sheets_of
from lab.formats.experiments import read_experiment
from lab.formats.results import read_results
from lab.model.experiment import point_text
from lab.report.words import times
from lab.runner.catalog import builtin_experiments

# Only apply_ft's card was published. The models are others' files, where the finding names one.
_RUNS: dict[str, tuple[str, dict[str, Any]]] = {
    "apply_ft": ("rtx_pro_6000", {"loaded": 0, "model": ["humanoid", "three_humanoids", "unitree_g1_flat"]}),
    "jtdaj": ("h100", {"model": ["three_humanoids"]}),
    "solver_init": ("h100", {"worlds": 8192, "layout": "world_last"}),
    "block_size": ("h100", {"worlds": 2048}),
}


def finding_rows(models: Path) -> Iterator[list[str]]:
    """A row for each ratio."""
    for name, (gpu, axes) in _RUNS.items():
        if "model" in axes:
            axes = axes | {"model": [str(models.resolve() / f"{model}.xml") for model in axes["model"]]}
        experiment = read_experiment(builtin_experiments()[name])
        named = [str(value) for claim in experiment.ratios for value in (claim.variant, claim.against)]
        variants = list(dict.fromkeys(named)) if experiment.compare == "variant" else ["decomposed"]
        with tempfile.TemporaryDirectory() as folder:
            lab.run(name, devices=[f"predict:{gpu}"], variants=variants, axes=axes, out=folder)
            results = read_results(Path(folder))
        for found in reproductions(sheets_of(results, results.experiments[name])):
            claim, (ours,) = found.claim, found.times.values()
            error = f"{ours / claim.ratio - 1:+.0%}" if ours and claim.ratio else ""
            pair, theirs = f"{claim.variant} / {claim.against}", times(claim.ratio) or "no gain"
            yield [name, gpu, pair, point_text(claim.where), theirs, times(ours), error]
