"""``python -m mmstats``."""

import sys

from mmstats.cli import main

if __name__ == "__main__":
    sys.exit(main())
