"""`python -m ruda_compile` is the `ruda-compile` command."""

import sys

from ruda_compile.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
