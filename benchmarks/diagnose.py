"""Measures diagnose: injected faults that it names, and findings in healthy networks.

Run from the project's root directory: python -m benchmarks.diagnose
"""

import argparse
from itertools import product
from typing import get_args

from tests.diagnostics.networks import DEVELOPMENT, HELD_OUT, is_applicable, make_case
from tinygrad_ml.diagnostics.report import Code


def count_successes(code, architectures, seeds):
    """Return how many cases are diagnosed correctly, and their total. None is a healthy case."""
    applicable = [each for each in architectures if is_applicable(code, each)]
    success_count = 0
    for architecture, seed in product(applicable, seeds):
        case = make_case(architecture, seed, code)
        codes = sorted({finding.code for finding in case.diagnose().findings})
        if code in codes or (code is None and not codes):
            success_count += 1
        else:
            print(f"  {code or 'healthy'}: {case.description}: found {codes}")
    return success_count, len(applicable) * len(seeds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5, help="per architecture and fault")
    parser.add_argument("--development", action="store_true", help="use the tuning cases")
    args = parser.parse_args()
    groups = {"development architectures": DEVELOPMENT}
    if not args.development:
        groups["held-out architectures"] = HELD_OUT
    first_seed, codes = 0 if args.development else 1000, get_args(Code.__value__)
    for title, architectures in groups.items():
        print(f"Seeds from {first_seed}, {title}")
        total_named = total_injected = 0
        for code in codes:
            seeds = range(first_seed, first_seed + args.seeds)
            named_count, injected_count = count_successes(code, architectures, seeds)
            total_named, total_injected = total_named + named_count, total_injected + injected_count
            print(f"{code}: {named_count} of {injected_count} named", flush=True)
        print(f"All faults: {total_named} of {total_injected} named")
        seeds = range(first_seed, first_seed + args.seeds * len(codes))
        clean_count, healthy_count = count_successes(None, architectures, seeds)
        print(
            f"Healthy: {healthy_count - clean_count} of {healthy_count} have a finding", flush=True
        )
