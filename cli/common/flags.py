"""The argument parser. It accepts `-trainMode` and `--train-mode`, and reports a mistake in one line."""

import argparse
import re
from collections.abc import Sequence
from dataclasses import fields
from typing import Any, NoReturn

from transept.core.errors import UserError, suggest
from transept.core.settings import GROUPS, OPTIONS
from transept.core.settings.conventions import suggest_convention
from transept.core.settings.options import flag, is_list, shown_default

_METAVARS: dict[Any, str] = {int: "N", float: "X"}


class _Help(argparse.RawDescriptionHelpFormatter):
    def _format_action_invocation(self, action: argparse.Action) -> str:
        if not action.option_strings:
            return super()._format_action_invocation(action)
        return f"{action.option_strings[0]} {self._format_args(action, action.dest.upper())}".rstrip()


class _Store(argparse.Action):
    """Stores a flag's value. When a flag is repeated, lists add up, and other values must agree."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, value: Any, spelling: str | None = None) -> None:
        if self.dest in parser.seen:
            earlier = getattr(namespace, self.dest)
            if isinstance(value, list):
                value = earlier + value
            elif str(value) != str(earlier):
                parser.error(f"{flag(self.dest)} is given twice, as {earlier} and as {value}. Give it once.")
        parser.seen.add(self.dest)
        setattr(namespace, self.dest, value)


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str | None, usage: str = "[flags]") -> None:
        super().__init__(
            prog=f"transept {command}",
            usage=f"%(prog)s {usage}",
            description=description,
            epilog="Each flag can also be written with dashes: -trainedModel is --trained-model.",
            formatter_class=lambda prog: _Help(prog, max_help_position=30),
            allow_abbrev=False,
        )
        self.register("action", None, _Store)
        self.seen: set[str] = set()
        self.add_argument("-help", action="help", help=argparse.SUPPRESS)

    def flag(self, name: str, help: str, group: Any = None, **options: Any) -> None:
        """Add the flag for the Python name `name`."""
        if options.get("default") not in (None, argparse.SUPPRESS):
            help += f" (default: {options['default']})"
        if "action" not in options and "choices" not in options:
            options.setdefault("metavar", _METAVARS.get(options.get("type"), "PATH"))
        spellings = dict.fromkeys([flag(name), "--" + name.replace("_", "-"), "-" + flag(name)])
        (group or self).add_argument(*spellings, dest=name, help=help.replace("%", "%%"), **options)

    def switch(self, name: str, help: str) -> None:
        self.flag(name, help, action="store_true")

    def setting(self, name: str, group: Any = None, help: str = "", several: bool = False) -> None:
        """Add the flag of a run's setting. It stays text, and absent unless given: the settings check it."""
        spec = OPTIONS[name]
        options: dict[str, Any] = {"default": argparse.SUPPRESS}
        options["metavar"] = "|".join(map(str, spec.metadata["choices"])) or _METAVARS.get(spec.type, "TEXT")
        if spec.type is bool or spec.metadata["words"]:
            options |= {"nargs": "?", "const": True, "metavar": "|".join([*spec.metadata["words"], "True", "False"])}
        elif several:
            options["nargs"] = "+"
        elif is_list(spec):
            options |= {"nargs": "+" if spec.default else "*", "metavar": "V"}
        default = f" (default: {shown})" if (shown := shown_default(spec)) else ""
        self.flag(name, help or spec.metadata["help"] + default, group, **options)

    def all_settings(self) -> None:
        for settings in GROUPS:
            group = self.add_argument_group(settings.__doc__)
            for spec in fields(settings):
                self.setting(spec.name, group, several=spec.name == "datapath")

    def read(self, arguments: Sequence[str]) -> argparse.Namespace:
        known = self._option_string_actions
        for argument in arguments:
            name = argument.partition("=")[0]
            if re.fullmatch(r"--?[A-Za-z][\w-]*", name) and name not in known:
                hint = suggest_convention(name) if "-conventions" in known else ""
                hint = hint or suggest(name, (flag for flag in known if not flag.startswith("--")))
                self.error(f"There is no flag {name}.{hint}")
        self.seen.clear()
        return self.parse_args(arguments)

    def error(self, message: str) -> NoReturn:
        message = re.sub(r"/--[\w-]+", "", message)
        ending = "" if message.endswith(("?", ".")) else "."
        raise UserError(f"{message[0].upper()}{message[1:]}{ending} See {self.prog} -help.")


def given_settings(args: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name, value in vars(args).items() if name in OPTIONS}


def as_flags(values: dict[str, Any]) -> list[str]:
    """The command line that gives these values. With `=`, even a value that starts with a dash stays a value."""
    words = []
    for name, value in values.items():
        words += [f"{flag(name)}={item}" for item in (value if isinstance(value, list) else [value])] or [flag(name)]
    return words


def add_model(parser: Parser, default: str = "", several: str = "") -> None:
    """`default` describes the model that is taken if none is named, and `several` what more than one mean."""
    help = "a shipped model, a checkpoint, or a run's folder for its best one"
    help += f"; {several}" * bool(several) + f" (default: {default})" * bool(default)
    parser.flag("trained_model", help, required=not default, nargs="+" if several else None)


def add_inference(parser: Parser, default_model: str = "", several: str = "") -> None:
    add_model(parser, default_model, several)
    modes = ("full", "half", "int8", "custom")
    parser.flag("mode", "the arithmetic (default: as the model was trained or stored)", choices=modes)
    parser.flag("weight_bits", "width of weights, for -mode custom", type=int)
    parser.flag("activation_bits", "width of activations, for -mode custom", type=int)
    add_device(parser)


def add_device(parser: Parser) -> None:
    parser.flag("devices", "a GPU's number, or cpu (default: the first GPU, else the CPU)", metavar="DEVICE")


def inference_options(args: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(args, name) for name in ("mode", "weight_bits", "activation_bits")} | {"device": args.devices}
