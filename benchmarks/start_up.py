"""How soon `translate` answers its first line, beside a bare `import torch`."""

import subprocess
import sys
from functools import partial

from common import TRANSEPT, in_turns, parser, table


def first_line(command: list[str]) -> None:
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdin and process.stdout
        print("A dog runs across the grass.", file=process.stdin, flush=True)
        assert process.stdout.readline().strip()
        process.kill()


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("model")
    flags.add_argument("--rounds", type=int, default=7)
    args = flags.parse_args()
    commands = {
        "import torch": [sys.executable, "-u", "-c", "import torch; print(input())"],
        "transept translate": [*TRANSEPT, "translate", "-trainedModel", args.model],
    }
    times = in_turns({name: partial(first_line, command) for name, command in commands.items()}, args.rounds)
    table(["", "seconds to the first line"], ([f"`{name}`", f"{seconds:.2f}"] for name, seconds in times.items()))


if __name__ == "__main__":
    main()
