"""`python -m ubep` is the `ubep` command."""

import sys

from ubep._cli import main

if __name__ == "__main__":
    sys.exit(main())
