"""Reruns every test marked `fuzz` with many more examples than CI tries.

python benchmarks/fuzz.py [--factor 100] [pytest's arguments, such as tests/text]
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--factor", type=int, default=100, help="times as many examples as in CI")
    args, for_pytest = parser.parse_known_args()
    return subprocess.call(
        [sys.executable, "-m", "pytest", "-m", "fuzz", "--durations", "0", *for_pytest],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"TOKENMILL_FUZZ_FACTOR": str(args.factor)},
    )


if __name__ == "__main__":
    sys.exit(main())
