"""Keeps reports printable where `sys.stdout` has a legacy encoding, such as cp1252."""

import sys

_ASCII_SPELLINGS = {
    "∂": "d", "×": "*", "·": "*", "−": "-", "–": "-", "±": "+/-", "→": "->", "…": "...",
    "∞": "inf", "Σ": "sum", "Φ": "Phi", "δ": "delta", "′": "'", "ᵀ": "^T", "²": "^2", "³": "^3",
    "⌊": "floor(", "⌋": ")",
} | {chr(ord("₀") + digit): str(digit) for digit in range(10)}  # fmt: skip


def make_printable(text: str) -> str:
    """Return `text` with ASCII in place of each character that `sys.stdout` cannot encode.

    `sys.stderr` needs no such step, because Python escapes what it cannot encode there.
    """
    encoding = None if text.isascii() else getattr(sys.stdout, "encoding", None)
    if not isinstance(encoding, str):
        return text
    spellings = {
        ord(character): spelling
        for character, spelling in _ASCII_SPELLINGS.items()
        if not character.encode(encoding, "ignore")
    }
    return text.translate(spellings).encode(encoding, "backslashreplace").decode(encoding)
