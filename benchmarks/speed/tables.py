"""Prints Markdown tables, a row at a time."""


def print_header(title, *header):
    print(f"\n### {title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)


def print_row(*cells):
    print(f"| {' | '.join(map(format_cell, cells))} |", flush=True)


def format_cell(cell):
    if isinstance(cell, str):
        return cell
    return f"{cell:,.0f}" if cell >= 100 else f"{cell:.3g}"


def format_ratio(ratio):
    return f"{ratio:.2f}x" if ratio < 10 else f"{ratio:.0f}x"
