"""Measures gradcheck: injected errors detected, false positives, and the time for a large model.

Run from the project's root directory: python -m benchmarks.gradcheck
"""

import argparse
import time
from collections import Counter

import numpy as np

import tinygrad_ml as tg
from tests.checking.fault_injection import RULES, inject_rule_error, make_network_with_primitive
from tests.engine.random_programs import generate_program
from tinygrad_ml import nn
from tinygrad_ml.engine.tape.backward import topological_order


def print_detection_counts(title, reports):
    """Print how many of the (name of the wrong operation, case, report) were located."""
    counts = Counter()
    for name, case, report in reports:
        counts.update(injected=1, detected=not report, located=report.culprit == name)
        if report.culprit != name:
            print(f"  {name} in {case}: {str(report).splitlines()[0]}")
    print(
        f"{title}: {counts['injected']} injected, {counts['detected']} detected, "
        f"{counts['located']} located"
    )


def check_each_rule(seed_count):
    for name, operand_index in RULES:
        for seed in range(seed_count):
            f, inputs = make_network_with_primitive(name, seed)
            with inject_rule_error(name, operand_index):
                yield name, f"operand {operand_index + 1}, seed {seed}", tg.gradcheck(f, *inputs)


def compute_gradient(f, inputs):
    values = [tg.Value(x) for x in inputs]
    f(*values).backward()
    return np.concatenate([np.ravel(value.grad) for value in values])


def check_random_programs(count):
    """The rule is drawn from those whose error changes the program's gradient beyond rounding."""
    for seed in range(count):
        f, inputs = generate_program(seed)
        used_ops = {node.op for node in topological_order(f(*map(tg.Value, inputs)))}
        rules, expected = (
            [rule for rule in RULES if rule[0] in used_ops],
            compute_gradient(f, inputs),
        )
        for choice in np.random.default_rng(seed).permutation(len(rules)):
            with inject_rule_error(*rules[choice]):
                if not np.allclose(compute_gradient(f, inputs), expected, rtol=1e-12, atol=1e-12):
                    yield rules[choice][0], f"program {seed}", tg.gradcheck(f, *inputs)
                    break


def count_false_positives(count, order):
    failure_count, max_error = 0, 0.0
    for seed in range(count):
        f, inputs = generate_program(seed)
        report = tg.gradcheck(f, *inputs, order=order)
        if not report:
            print(f"  program {seed}: {str(report).splitlines()[0]}")
        failure_count, max_error = failure_count + (not report), max(max_error, report.max_error)
    print(
        f"Order {order}: {failure_count} false positives on {count} programs; "
        f"largest error {max_error:.1e}"
    )


def time_large_model(widths):
    tg.seed(0)
    model = nn.MLP(widths[0], widths[1:])
    x, labels = tg.randn(32, widths[0]), np.arange(32) % widths[-1]

    def time_check(order):
        start = time.perf_counter()
        report = tg.gradcheck(lambda: nn.cross_entropy(model(x), labels), wrt=model, order=order)
        verdict = "passed" if report else f"failed in {report.culprit}"
        return f"{verdict} in {time.perf_counter() - start:.1f} s"

    count = sum(parameter.size for parameter in model.parameters())
    print(f"{count:,} parameters: {time_check(1)}; order 2 {time_check(2)}; ", end="")
    with inject_rule_error("relu", 0):
        print(f"with an error in relu, {time_check(1)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=int, default=1000, help="how many random programs")
    count = parser.parse_args().programs
    primitive_count = len({name for name, _ in RULES})
    print_detection_counts(
        f"Each of {len(RULES)} rules of {primitive_count} primitives", check_each_rule(seed_count=3)
    )
    print_detection_counts("One rule in each random program", check_random_programs(count // 10))
    count_false_positives(count, order=1)
    count_false_positives(count // 10, order=2)
    time_large_model([784, 128, 10])
    time_large_model([784, 1280, 10])
