"""Train a translation model or a language model.

Settings come in layers: the defaults, then -config, then these flags.
"""

import shlex
from pathlib import Path
from typing import Any

from transept.cli.flags import Parser, given_settings
from transept.core.runtime.files import to_json
from transept.core.runtime.log import log, shell_word
from transept.core.settings.loading import load_settings, presets
from transept.profiling.display import printable


def parser() -> Parser:
    flags = Parser("train", __doc__)
    flags.flag("config", f"a TOML file, or a preset: {', '.join(presets())}", metavar="NAME|FILE")
    flags.switch("json", "print the run's summary as JSON")
    flags.all_settings()
    return flags


def run(arguments: list[str]) -> int:
    args = parser().read(arguments)
    settings = load_settings(args.config, **given_settings(args))

    from transept.core.runtime.machine import tune_process
    from transept.core.training.setup import run_training
    from transept.lm.task import LanguageTask
    from transept.mt.task import TranslationTask

    tune_process()
    summary = run_training(settings, {"mt": TranslationTask, "lm": LanguageTask}).summary
    if not summary:  # under torchrun, rank 0 speaks for all
        return 0
    if settings.profile and not args.json and not summary["stoppedBySignal"]:
        from transept.profiling.reports import as_text, open_report

        print(as_text(open_report(Path(summary["folder"]))))
        log.info(f"Next: open {Path(summary['folder']) / 'profile.html'}")
        return 0
    print(to_json(summary) if args.json else _describe(summary))
    if summary["stoppedBySignal"]:
        return 128 + summary["stoppedBySignal"]
    folder = shell_word(summary["folder"])
    if summary["task"] == "mt":
        source = shlex.quote(summary["samples"][0]["source"])
        log.info(f"Next: echo {source} | transept translate -trainedModel {folder}")
    else:
        log.info(f"Next: transept generate -trainedModel {folder} -prompt 'The '")
    return 0


def _describe(summary: dict[str, Any]) -> str:
    lines = [f"From the validation split of {summary['data']}:\n"] if summary["samples"] else []
    for sample in summary["samples"]:
        lines += [*(f"  {name + ':':14}{printable(text)}" for name, text in sample.items()), ""]
    scores = (summary["validation"] or {}).items()
    speed = f"{summary['steps']} steps in {summary['seconds']:.0f} s, {summary['tokensPerSecond']:,.0f} tokens/s"
    results = [f"{name} {value:.4g}" for name, value in scores if isinstance(value, float)]
    return "\n".join([*lines, f"{summary['folder']}: {', '.join([speed, *results])}"])
