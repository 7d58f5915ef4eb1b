"""`python -m npusim`, which is the same as `npusim`."""

import sys

from npusim.cli import main

if __name__ == "__main__":
    sys.exit(main())
