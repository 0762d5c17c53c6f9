"""Sets a run up, on one rank or several: here the settings become a task, a model and small configurations."""

import logging
import logging.handlers
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from transept.core.attention import attention_backend
from transept.core.attention.layouts import embed_layout
from transept.core.checkpoint.format import LAST, Checkpoint
from transept.core.checkpoint.run_folder import CONFIG, SUMMARY, claim_folder, refuse_restart, refuse_taken
from transept.core.errors import UserError
from transept.core.nn.native.library import library
from transept.core.optim.optimizers import Optimizers
from transept.core.optim.schedules import Schedule
from transept.core.quantization.scheme import Scheme
from transept.core.runtime.launch import launch
from transept.core.runtime.log import attached, console, log, shell_word
from transept.core.runtime.machine import choose_devices, describe, return_freed_memory
from transept.core.runtime.memory import out_of_memory_says
from transept.core.runtime.ranks import Place, Ranks, join_ranks
from transept.core.runtime.rendezvous import join_job
from transept.core.settings import Settings, loading
from transept.core.settings.defaults import planned_steps
from transept.core.settings.training import OptimizerSettings, PrecisionSettings
from transept.core.training.fine_tuning import with_rates
from transept.core.training.freezing import count_trained
from transept.core.training.memory_plan import plan_split
from transept.core.training.precision import Precision, pinned_tf32
from transept.core.training.prepare import Preparation, prepare
from transept.core.training.profiled import ProfilingTrainer
from transept.core.training.reporting import require_tensorboard
from transept.core.training.results import count_parameters, summarize, write_profile, write_results
from transept.core.training.sharded_step import ShardedStepper, refuse_unshardable
from transept.core.training.step import OUT_OF_MEMORY, StepConfig, Stepper
from transept.core.training.step_plan import plan_steps, refuse_unfit_for_triton, with_compiling
from transept.core.training.task import Task
from transept.core.training.trainer import Trainer, TrainerConfig
from transept.core.training.trials import Rebuild

TaskMaker = Callable[[Settings, Checkpoint | None, Ranks], Task]
# Each machine of a job may choose these for itself.
_OWN_SETTINGS = {"batchSplit", "recompute", "compile", "cudaGraph", "tf32", "tensorboard", "peerTimeout"}


@dataclass(frozen=True)
class Run:
    """What training returns: the run's folder, and the content of its summary.json. Only rank 0's process has them."""

    folder: Path
    summary: dict[str, Any]
    signal: int = 0  # the one that stopped the run, in every process


def starting_point(settings: Settings) -> tuple[Settings, Checkpoint | None]:
    """The settings completed from the run to resume, or the model to start from; and that checkpoint."""
    settings = replace(settings, layout=embed_layout(settings.layout))
    if settings.resume:
        folder = Path(settings.resume).expanduser()
        if (folder / LAST).is_file():
            start = Checkpoint.load(folder / LAST)
            if not start.training:
                raise UserError(f"{folder / LAST} holds weights alone. Start a new run from it with -initFrom.")
            return loading.resumed(settings, start.settings), start
        refuse_restart(folder)
        # It ended before its first save, so it starts again.
        settings = loading.resumed(settings, loading.load_settings(folder / CONFIG))
    if settings.init_from:
        start = Checkpoint.load(settings.init_from)
        if start.quantization:
            raise UserError(f"{settings.init_from} is stored as integers. Start from the float model it was made from.")
        return loading.inherited(settings, start.settings), replace(start, training=None)
    return settings, None


def run_training(settings: Settings, make_tasks: dict[str, TaskMaker]) -> Run:
    """Train the task that the settings name, starting more processes if they name several devices."""
    resolved, start = starting_point(settings)
    if resolved.task not in make_tasks:
        raise UserError(f"These settings are for -task {resolved.task}. Use transept.{resolved.task}.train.")
    loading.refuse_idle(resolved)
    attention_backend(resolved.attention)
    if resolved.tensorboard:
        require_tensorboard()
    if resolved.out_dir:
        refuse_taken(Path(resolved.out_dir).expanduser())
    with console(), join_job(choose_devices(resolved.devices), resolved.peer_timeout) as places:
        if len(places) == 1:
            return _run_rank(resolved, start, make_tasks[resolved.task], places[0])
        del start
        run, heard = launch(places, partial(_open_and_run_rank, settings, make_tasks[resolved.task]))
    if heard and run.signal:  # the ranks hear every signal as SIGTERM
        return Run(run.folder, run.summary and run.summary | {"stoppedBySignal": heard}, heard)
    return run


def _open_and_run_rank(settings: Settings, make_task: TaskMaker, place: Place) -> Run:
    return _run_rank(*starting_point(settings), make_task, place)


def _run_rank(settings: Settings, start: Checkpoint | None, make_task: TaskMaker, place: Place) -> Run:
    began = time.perf_counter()
    with join_ranks(settings.devices, place) as ranks, ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng([ranks.device] if ranks.device.type == "cuda" else []))
        stack.enter_context(out_of_memory_says(f"Raise -batchSplit. {OUT_OF_MEMORY}"))
        stack.enter_context(console(ranks.leads))
        # Messages wait here for the folder, which is made only once the data and the settings prove good.
        logfile = logging.handlers.MemoryHandler(capacity=1)
        stack.enter_context(attached(logfile))
        task = make_task(settings, start, ranks)
        stack.enter_context(pinned_tf32(settings.tf32, ranks.device))
        stepper = stack.enter_context(closing(build_stepper(task, start)))
        folder = stack.enter_context(claim_folder(settings.out_dir, settings.resume)) if ranks.leads else None
        if folder:
            handler = logging.FileHandler(folder / "logfile", encoding="utf-8", errors="backslashreplace")
            handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
            logfile.setTarget(stack.enter_context(closing(handler)))
        s = task.settings
        total_steps = planned_steps(s, task.batches.steps_per_epoch)
        schedule = Schedule(s.select(OptimizerSettings), total_steps, may_shorten="warmup" not in s.given)
        kind, resumed = ProfilingTrainer if s.profile else Trainer, start.training if start else None
        trainer = kind(stepper, schedule, s.select(TrainerConfig), folder, resumed)
        if start and start.training and settings.batch_split != start.settings.batch_split:
            stepper.split = task.settings.batch_split
        if start:  # the caller holds the checkpoint too, which is larger than the model
            start.weights.clear()
            (start.training or {}).clear()
        del start, resumed
        return _fit(trainer, began, partial(stepper_with, settings, make_task, ranks))


def stepper_with(settings: Settings, make_task: TaskMaker, ranks: Ranks, changes: dict[str, Any]) -> Stepper:
    """A new run's stepper, as if the flags in `changes` had been given too."""
    settings, start = starting_point(replace(settings, **changes, given=settings.given.union(changes)))
    return build_stepper(make_task(settings, start, ranks), start)


def build_stepper(task: Task, start: Checkpoint | None) -> Stepper:
    ranks, resumed = task.ranks, start.training if start else None
    _refuse_disagreement(task)
    if resumed and resumed["fingerprint"] != task.fingerprint:
        raise UserError(
            f"The data ({task.label}) is not what this run was trained on. "
            "Point -datapath at the original, or fine-tune on the new data with -initFrom."
        )
    task.settings = with_rates(task.settings, start, task.batches.steps_per_epoch, ranks.device)
    other_ranks = resumed and len(resumed["splits"]) != ranks.size
    if start and other_ranks and task.settings.batch_split == start.settings.batch_split:
        task.settings = replace(task.settings, batch_split=0)
    refuse_unshardable(task.settings, ranks.size)
    task.settings = s = replace(task.settings, batch_split=plan_split(task))
    if s.reduce_dtype != "fp32" and ranks.size == 1 and not s.resume:
        raise UserError("-reduceDtype has no effect on one device. Leave it out.")
    if s.tf32 and ranks.device.type != "cuda" and not s.resume:
        raise UserError("-tf32 has no effect on a CPU. Leave it out.")
    sharded = s.shard and ranks.size > 1
    if sharded and ranks.device.type == "cpu":
        return_freed_memory()  # or the holes that gathered layers leave in the heap take all that sharding saves
    torch.default_generator.manual_seed(s.seed)
    model = task.build_model()
    steps = planned_steps(s, task.batches.steps_per_epoch)
    task.settings = s = with_compiling(s, ranks.device, steps, count_parameters(model))
    scheme = Scheme.of(s) if s.train_mode == "manmp" else None
    precision = Precision(s.select(PrecisionSettings), ranks.device)
    refuse_unfit_for_triton(s, ranks.device, precision.kind)
    plan = plan_steps(s, ranks.device, precision.kind, ranks.size)
    how = s.select(Preparation, scheme=scheme, compile_static=plan.compile_static)
    unmerged = resumed.get("unmerged", {}) if resumed else {}
    prepare(model, how, ranks, task.starting_weights(start) | unmerged if start else None)
    config = s.select(
        StepConfig, capturable=plan.capturable, cuda_graph=plan.cuda_graph, compile_static=plan.compile_static
    )
    if sharded:
        stepper: Stepper = ShardedStepper(task, model, s.select(OptimizerSettings), precision, config)
    else:
        stepper = Stepper(task, model, Optimizers(model, s.select(OptimizerSettings)), precision, config)
    where = describe(ranks.device) + (f" × {ranks.size} {'sharded ' * sharded}ranks" if ranks.size > 1 else "")
    if ranks.device.type == "cpu":
        where += ", with fused kernels" if library() else ", without fused kernels"
    log.info(f"Model: {count_parameters(model):,} parameters, {s.attention} attention, on {where}.")
    if s.freeze or s.lora_rank:
        log.info(f"{count_trained(model):,} parameters are trained, and the others are frozen.")
    rounded = f"{scheme}, simulated in " if scheme else ""
    log.info(f"-trainMode {s.train_mode}: {rounded}{stepper.precision}.")
    if plan.description:
        log.info(plan.description)
    return stepper


def _refuse_disagreement(task: Task) -> None:
    """Refuse ranks that differ in their data, or in a number or switch. Paths and devices may differ."""
    stored = task.settings.stored()
    numbers = {key: stored[key] for key in stored.keys() - _OWN_SETTINGS if isinstance(stored[key], int | float)}
    fingerprints, settings = zip(*task.ranks.gather((task.fingerprint, numbers)))
    if len(set(fingerprints)) > 1:
        raise UserError("The ranks read different data. Give every machine the same corpus and settings.")
    if differing := {f"-{key}" for other in settings for key, _ in other.items() ^ numbers.items()}:
        raise UserError(f"The ranks differ in {', '.join(sorted(differing))}. Give every process the same flags.")


def _fit(trainer: Trainer, began: float, rebuild: Rebuild) -> Run:
    folder, progress = trainer.folder, trainer.progress
    began -= progress.seconds  # of the run before it was resumed
    if trainer.finished:
        log.info(f"This run is finished: {trainer.finished}. Raise that limit to go on.")
        with trainer.stepper.whole_model():
            summary = summarize(trainer, began)
        if folder and not (folder / SUMMARY).exists():
            write_results(trainer, folder, summary, None)
        return Run(folder or Path(), summary)
    trainer.write_config()
    doing = f"Resuming at step {progress.step}" if progress.step else "Training"
    log.info(f"{doing} in {folder}, {trainer.steps_per_epoch} steps an epoch.")
    trainer.fit()
    command = f"transept train -resume {shell_word(str(folder))}"
    log.info(
        f"Saved at step {progress.step}. To go on: {command}" if trainer.signal else f"Finished: {trainer.finished}."
    )
    with trainer.stepper.whole_model():
        summary = summarize(trainer, began)
    profile = trainer.profile()
    if folder:
        write_results(trainer, folder, summary, profile)
    if isinstance(trainer, ProfilingTrainer):  # last, since a trial may be interrupted, or killed for want of memory
        for _ in trainer.run_trials(profile, rebuild):
            if folder:
                write_profile(trainer, folder, summary, profile)
    return Run(folder or Path(), summary, trainer.signal)
