"""The command line that every demo shares."""

import argparse
from pathlib import Path


def parse_arguments(description, parser=None):
    """Parse `--quick` and `--out`, plus whatever `parser` already has, and create `--out`."""
    parser = parser or argparse.ArgumentParser()
    parser.description = description
    parser.add_argument("--quick", action="store_true", help="a short run, to see that it works")
    parser.add_argument("--out", type=Path, default=Path("out"), help="output directory")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    return args
