"""`transept COMMAND`. A command imports torch only once its flags are read, so help is instant."""

import importlib
import io
import os
import sys
from collections.abc import Sequence

from transept.core.errors import TrainingFailed, UserError, suggest
from transept.core.runtime.log import console
from transept.profiling.errors import TraceError

COMMANDS = {
    "train": "train a translation model or a language model",
    "translate": "translate text, or score given translations",
    "evaluate": "score a model on held-out data",
    "generate": "continue a text with a language model",
    "quantize": "write a model stored as integers",
    "export": "write a model for CTranslate2",
    "average": "average checkpoints",
    "profile": "report on a trace, run under Nsight Systems, or compare variants",
}


def main(arguments: Sequence[str] | None = None) -> int:
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["-help"]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        with console(os.environ.get("RANK", "0") == "0"):
            status = _dispatch(command, rest)
        sys.stdout.flush()
        return status
    except (UserError, TraceError, TrainingFailed) as error:
        print(f"transept: {error}", file=sys.stderr)
        return 1 if isinstance(error, TrainingFailed) else 2
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains as it exits
        return 141
    except KeyboardInterrupt:
        print("transept: interrupted.", file=sys.stderr)
        return 130


def _dispatch(command: str, arguments: list[str]) -> int:
    if command in ("-h", "-help", "--help", "help"):
        listing = "\n".join(f"  {name:10} {summary}" for name, summary in COMMANDS.items())
        print(f"usage: transept COMMAND [flags]\n\n{listing}\n\n`transept COMMAND -help` lists a command's flags.")
        return 0
    if command in ("-version", "--version"):
        from importlib.metadata import version

        print(version("transept"))
        return 0
    if command not in COMMANDS:
        raise UserError(f"There is no command {command!r}.{suggest(command, COMMANDS)} See transept -help.")
    return importlib.import_module(f"transept.cli.{command}").run(arguments) or 0
