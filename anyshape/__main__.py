"""`python -m anyshape` is the `anyshape` command."""

import sys

from anyshape.driver import main

if __name__ == "__main__":
    sys.exit(main())
