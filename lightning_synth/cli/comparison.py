"""`compare` and `demo`: the commands that train with and without synthetic images, for equal optimizer steps."""

__lazy_modules__ = ["lightning_synth.miniature.experiments"]

import argparse
import math
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Literal, NoReturn

from lightning.pytorch.utilities import rank_zero_only
from tqdm.auto import tqdm

from lightning_synth.callbacks.progress import hide_startup_messages
from lightning_synth.cli.parsing import create_parser
from lightning_synth.cli.training import SynthCLI
from lightning_synth.comparison.arms import ARMS, configure_arm, get_default_arms
from lightning_synth.comparison.runs import PlannedRun, Run, SourceHashes, Split, describe_plan, describe_reused_runs
from lightning_synth.comparison.scores import HEADLINE_METRICS, Scores, estimate_chance_level
from lightning_synth.errors import SettingError, require, require_range, resolve_path
from lightning_synth.miniature.experiments import EXPERIMENTS

_DISABLE_PERIODIC_VALIDATION = [
    "--trainer.num_sanity_val_steps=0",
    "--trainer.check_val_every_n_epoch=1000000000",
    "--trainer.val_check_interval=1.0",  # with the previous setting, an interval in steps must not exceed an epoch
]

_print_on_rank_zero = rank_zero_only(print)


def compare_arms(
    fit_args: list[str],
    out: Path,
    arms: Sequence[str] | None,
    seeds: int,
    steps: int | None,
    metric: str | None,
    redraw: bool,
    split: Split,
) -> None:
    """Train and score each arm. `fit_args` are arguments of `fit`, and the other parameters are the command's flags."""
    require_range("seeds", seeds, 1)
    require_range("steps", steps, 1)
    out = resolve_path("out", out)
    base_run = _build_run(fit_args)
    scored_records = base_run.data.splits[split]
    require(scored_records, f"--split={split}, but there are no {split} images. Add some, or raise `val_fraction`.")
    arms, steps = arms or get_default_arms(base_run.data), steps or base_run.count_steps()
    arms_by_name = {arm if arm in ARMS else Path(arm).stem: arm for arm in arms}
    require(len(arms_by_name) == len(arms), f"Two of --arms={list(arms)} have the same name. Rename one.")
    results_directory, source_hashes = out / "runs", SourceHashes()

    def build_arm_run(name: str, seed: int) -> Run:
        limits = [f"--trainer.max_steps={steps}", "--trainer.max_epochs=-1", *_DISABLE_PERIODIC_VALIDATION]
        logs = f"--trainer.default_root_dir={out / 'logs' / name / f'seed_{seed}'}"
        run = _build_run(fit_args, arms_by_name[name], [*limits, logs, f"--seed_everything={seed}"])
        generators = run.data.generator, getattr(getattr(run.data, "paste", None), "generator", None)
        for generator in filter(None, generators):
            generator.seed += seed * redraw
        return run

    # Every run is built before any trains, so that an invalid setting is reported immediately.
    plan: list[PlannedRun] = []
    for seed, name in tqdm(list(product(range(seeds), arms_by_name)), "Planning", unit="run", delay=5, leave=False):
        run = build_arm_run(name, seed)
        plan.append(planned := PlannedRun(name, seed, len(run.data.splits[split])))
        if stored_metrics := run.load_metrics(results_directory, split, source_hashes):
            metric, planned.score = _select_metric(stored_metrics, metric)
        elif redraw or not any(other.missing_images for other in plan if other.arm_name == name):  # seeds share pools
            planned.missing_images = run.count_missing_images()
    reused_description = describe_reused_runs(plan)
    _print_on_rank_zero(describe_plan(plan, steps), flush=True)

    scores_by_arm: dict[str, list[float]] = {name: [] for name in arms_by_name}
    for index, planned in enumerate(plan, 1):
        _print_on_rank_zero(f"Run {index} of {len(plan)}: {planned.arm_name}, seed {planned.seed}", flush=True)
        score, origin = planned.score, ", from an earlier run"
        if score is None:
            run, origin = build_arm_run(planned.arm_name, planned.seed), ""
            metric, score = _select_metric(run.train_and_score(results_directory, split, source_hashes), metric)
        scores_by_arm[planned.arm_name].append(score)
        _print_on_rank_zero(f"  {metric} {score:.4f} on {planned.scored_image_count:,} images{origin}", flush=True)
    scores = Scores(str(metric), steps, scores_by_arm, estimate_chance_level(str(metric), scored_records))
    _write_results(scores, reused_description, out)


def demo(
    out: Path = Path("demo"),
    task: Literal["detection", "classification"] = "detection",
    steps: int | None = None,
    seed: int = 0,
) -> None:
    """Generate a pool with the bundled miniature, and train with and without it for equal steps.

    Args:
        out: The directory for the data, the pool and the preview image.
        task: Detection with ReCon and pasted objects, or classification with BOB.
        steps: Optimizer steps of each run.
        seed: Seeds the data and the training.
    """
    require_range("steps", steps, 1)
    out = resolve_path("out", out)
    experiment = EXPERIMENTS[task]
    steps = steps or experiment.steps
    root = experiment.write_data(out / task, seed=seed)
    arms = {
        name: experiment.create_datamodule(root, pool_dir=out / "synth_pool", **arm)
        for name, arm in experiment.create_arms().items()
    }
    *_, mixed = arms.values()
    mixed.generate()
    mixed.preview().save(preview_path := out / f"{task}.png")

    scores = {}
    for name, data in arms.items():
        print(f"Training {name} for {steps} steps")
        scores[name] = experiment.train_and_score(data, steps, seed)
    print(f"\n{experiment.score_name} on {len(mixed.splits['val'])} real images, with the miniature's models:")
    for name, score in scores.items():
        print(f"  {name:14}{score:5.1f}")
    if task == "detection":
        print("Classic is flips, zooms, shifts and brightness. The full recipe adds ReCon, and pastes objects.")
    print(f"Real images beside their synthetic ones: {preview_path}")


def run(command: str, args: list[str]) -> None:
    with hide_startup_messages():
        if command == "demo":
            demo(**create_parser(demo, command).parse_args(args))
        else:
            _run_compare(command, args)


def _run_compare(command: str, args: list[str]) -> None:
    parser = _Parser(
        prog=f"lightning-synth {command}",
        description="Train a config as several arms, for equal optimizer steps. Run it again to resume. "
        "It also takes the arguments of `fit`, such as -c run.yaml.",
        allow_abbrev=False,
    )
    add_flag = parser.add_argument
    add_flag("--out", type=Path, default=Path("comparison"), help="The directory for the results and the logs.")
    add_flag("--arms", nargs="+", help=f"Any of {', '.join(ARMS)}, or YAML files that override the config.")
    add_flag("--seeds", type=int, default=3, help="How many times each arm is trained (default: 3).")
    add_flag("--steps", type=int, help="Optimizer steps of every run. By default, as many as the config trains for.")
    add_flag("--metric", help="The name of a metric that the module logs. By default, its mAP or accuracy.")
    add_flag("--split", choices=["val", "test"], default="val", help="The split that scores each run (default: val).")
    add_flag("--redraw", action="store_true", help="Generate a pool for each seed, to include that variance.")
    settings, fit_args = parser.parse_known_args(args)
    compare_arms(fit_args, **vars(settings))


class _Parser(argparse.ArgumentParser):
    """Not jsonargparse's parser, which has no `parse_known_args`."""

    def error(self, message: str) -> NoReturn:
        raise SettingError(f"{message}. See `{self.prog} --help`.")


def _build_run(fit_args: list[str], arm: str | None = None, overrides: Sequence[str] = ()) -> Run:
    """Instantiate a config. `arm` is a built-in arm, a YAML file that overrides the config, or None for no change."""
    if arm is not None and arm not in ARMS:
        require(Path(arm).is_file(), f"--arms has {arm!r}, which is neither a file nor one of: {', '.join(ARMS)}.")
        fit_args = [*fit_args, f"--config={arm}"]
    cli = SynthCLI([*fit_args, *overrides], run=False)
    if arm in ARMS:
        configure_arm(cli.datamodule, arm)
    settings = cli.config.clone()
    settings.pop("trainer.default_root_dir")
    return Run(cli.trainer, cli.model, cli.datamodule, f"{arm if arm in ARMS else 'file'}\n{cli.parser.dump(settings)}")


def _select_metric(metrics: dict[str, float], name: str | None) -> tuple[str, float]:
    """Return the name and value of the metric `name`, or by default of the only metric or a headline one."""
    defaults = list(metrics) if len(metrics) == 1 else [metric for metric in HEADLINE_METRICS if metric in metrics]
    selected, logged = name or next(iter(defaults), ""), ", ".join(metrics) or "nothing"
    require(selected in metrics, f"--metric={name} selects no metric. The result is stored, and it logged: {logged}.")
    value = metrics[selected]
    require(math.isfinite(value), f"{selected} is {value}: training diverged. Lower the learning rate.")
    return selected, value


@rank_zero_only
def _write_results(scores: Scores, reused_description: str, output_directory: Path) -> None:
    print(f"\n{scores.format_table()}\n{reused_description}".rstrip())
    csv_path, plot_path = output_directory / "results.csv", output_directory / "results.png"
    try:
        scores.write_csv(csv_path)
        scores.write_plot(plot_path)
    except OSError as error:
        raise SettingError(f"Cannot write {error.filename}: {error.strerror}. Close it, and run again.") from error
    print(f"Every score is in {csv_path}, and plotted in {plot_path}.")
