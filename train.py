"""`python train.py …` is `transept train …`."""

import sys
from importlib.util import find_spec
from pathlib import Path

if __name__ == "__main__":
    if find_spec("transept") is None:
        print(f'Install Transept first: pip install -e "{Path(__file__).resolve().parent}"', file=sys.stderr)
        sys.exit(2)
    from transept.cli.main import main

    sys.exit(main(["train", *sys.argv[1:]]))
