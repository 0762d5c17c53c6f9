"""Write a translation model for CTranslate2, with its tokenizer and a short example beside it."""

from pathlib import Path

from transept.cli.flags import Parser, add_model
from transept.core.runtime.log import log, shell_word


def parser() -> Parser:
    flags = Parser("export", __doc__, "-trainedModel M -output DIR [flags]")
    add_model(flags)
    flags.flag("format", "the format", choices=("ctranslate2",), default="ctranslate2")
    flags.flag("output", "a new folder", required=True)
    flags.flag("mode", "fp32 or int8 weights (default: int8 for a model of 8 bits or fewer)", choices=("full", "int8"))
    flags.flag("target_lang", "for a model with several, the language to export it for", metavar="TAG")
    return flags


def run(arguments: list[str]) -> None:
    args = parser().read(arguments)

    from transept.mt import export_ctranslate2

    mode = export_ctranslate2(args.trained_model, args.output, mode=args.mode, target_lang=args.target_lang)
    print(args.output)
    example = shell_word(Path(args.output) / "example.py")
    log.info(f"Exported with {'int8' if mode == 'int8' else 'fp32'} weights. Next: python {example} < source.txt")
