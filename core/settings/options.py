"""How a setting is declared, spelled and checked. The settings themselves are in the files beside this one."""

import math
import re
from collections.abc import Mapping
from dataclasses import Field, field
from datetime import date, time
from typing import Any, get_args, get_origin

from transept.core.errors import UserError, suggest

Condition = Mapping[str, tuple[Any, ...]]

_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_KINDS = {bool: "True or False", int: "a whole number", float: "a number", str: "text"}


def option(
    default: Any,
    help: str,
    *,
    choices: tuple[Any, ...] = (),
    low: float = 0,
    high: float = math.inf,
    words: tuple[str, ...] = (),
    when: Condition | None = None,
    resolved: str = "",
    fixed: bool = False,
    adjustable: bool = False,
) -> Any:
    """Declare a setting. A switch may also take `words`, and then has the type `bool | str`.

    `when` lists the values of other settings under which this one has an effect. A `fixed` one gives
    the weights their meaning, so `-initFrom` cannot change it. An `adjustable` one may change at `-resume`.
    `resolved` tells users what a run gets, where that need not be `default`.
    """
    rules = {"choices": choices, "low": low, "high": high, "words": words, "when": when or {}, "resolved": resolved}
    return field(default=default, metadata={"help": help, "fixed": fixed, "adjustable": adjustable, **rules})


def camel(name: str) -> str:
    return re.sub(r"_(.)", lambda match: match[1].upper(), name)


def flag(name: str) -> str:
    return "-" + camel(name)


def bare(spelling: str) -> str:
    """Normalize a name, so that `trainMode`, `train-mode` and `TRAIN_MODE` compare equal."""
    return re.sub(r"[-_]", "", spelling).lower()


def show(value: Any) -> str:
    """A value as it is typed after its flag."""
    return " ".join(map(str, value)) if isinstance(value, tuple | list) else str(value)


def shown_default(spec: Field[Any]) -> str:
    return spec.metadata["resolved"] or show(spec.default)


def is_list(spec: Field[Any]) -> bool:
    return get_origin(spec.type) is tuple


def checked(spec: Field[Any], value: Any) -> Any:
    """`value`, from a flag, a file or Python, as the setting's type and within its bounds."""
    if not is_list(spec):
        return _checked_item(spec, spec.type, value)
    items = value if isinstance(value, list | tuple) else [value] * (value != "")
    return tuple(_checked_item(spec, get_args(spec.type)[0], item) for item in items)


def _checked_item(spec: Field[Any], kind: Any, value: Any) -> Any:
    name, rules = flag(spec.name), spec.metadata
    if str(value).lower() in rules["words"]:
        return str(value).lower()
    kind = bool if rules["words"] else kind
    try:
        result = convert(kind, value)
    except (ValueError, KeyError, OverflowError):
        raise UserError(f"{name} takes {', '.join([*rules['words'], _KINDS[kind]])}, not {value!r}.") from None
    if rules["choices"]:
        result = result.lower() if kind is str else result
        if result not in rules["choices"]:
            names = [str(choice) for choice in rules["choices"]]
            raise UserError(f"{name} is one of {', '.join(names)}, not {value!r}.{suggest(str(value), names)}")
    elif kind in (int, float) and not (rules["low"] <= result <= rules["high"] and result < 2**62):
        upper = f"to {rules['high']}" if rules["high"] < math.inf else "up"
        raise UserError(f"{name} takes values from {rules['low']} {upper}, not {value}.")
    return result


def convert(kind: type, value: Any) -> Any:
    if kind is bool:
        return _TRUTH[str(value).lower()]
    if isinstance(value, bool | list | tuple | dict | date | time) or value is None:
        raise ValueError(value)
    if kind is int and isinstance(value, float) and not value.is_integer():
        raise ValueError(value)
    return kind(value)
