"""Average the weights of checkpoints of one model."""

from pathlib import Path

from transept.cli.flags import Parser
from transept.cli.streams import refuse_overwrite


def parser() -> Parser:
    flags = Parser("average", __doc__, "-trainedModel M … -output FILE")
    flags.flag("trained_model", "checkpoints, or a run's folder for those that it kept", nargs="+", required=True)
    flags.flag("output", "the checkpoint to write", required=True)
    return flags


def run(arguments: list[str]) -> None:
    args = parser().read(arguments)

    from transept.core.checkpoint.format import average

    inside = (
        path
        for model in args.trained_model
        for path in Path(model).glob("*.chkpt")
        if path.name.startswith(("step", "epoch", "last"))
    )
    refuse_overwrite(args.output, *args.trained_model, *inside)
    average(args.trained_model).save(Path(args.output))
    print(args.output)
