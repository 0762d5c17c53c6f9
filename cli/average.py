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

    from transept.core.checkpoint.format import average, kept_checkpoints

    paths = kept_checkpoints(args.trained_model)
    refuse_overwrite(args.output, *paths)
    average(paths).save(Path(args.output))
    print(args.output)
