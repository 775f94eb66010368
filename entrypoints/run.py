"""What MLproject runs: the command line of this checkout, whichever one is installed."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    from nanochat.cli.main import run

    run()
