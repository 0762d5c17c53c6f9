"""`python -m transept.cli` is `transept`."""

import sys

from transept.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
