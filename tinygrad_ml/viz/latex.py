"""Converts the steps of an explanation to a LaTeX document. Every character of it is escaped."""

import re
import unicodedata
from collections.abc import Iterable
from string.templatelib import Template

from tinygrad_ml.viz.steps import StepSequence

_PREAMBLE = r"""\documentclass{article}
\usepackage[T1]{fontenc}
\usepackage{amsmath}
\usepackage[margin=2.5cm]{geometry}
\setcounter{MaxMatrixCols}{12}
\setlength{\parindent}{0pt}
\setlength{\parskip}{6pt}
"""

_TEXT_ESCAPES = {
    **{character: "\\" + character for character in "#$%&_{}"},
    **{character: f"{{{character}}}" for character in "[]-,"},  # no ligatures or arguments
    "\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}",
    "<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "`": r"\textasciigrave{}",
}  # fmt: skip
_MATH_SYMBOLS = {
    "∂": r"\partial", "×": r"\times", "·": r"\cdot", "−": "-", "→": r"\to", "…": r"\dots",
    "∞": r"\infty", "Σ": r"\sum", "Φ": r"\Phi", "⌊": r"\lfloor", "⌋": r"\rfloor",
    "′": "{}'", "ᵀ": r"{}^{\top}", "²": "{}^{2}", "³": "{}^{3}",
    **{chr(0x2080 + digit): f"{{}}_{{{digit}}}" for digit in range(10)},
    **{
        letter: "\\" + unicodedata.name(letter).split()[-1].lower().replace("lamda", "lambda")
        for letter in "αβγδεζηθικλμνξπρστυφχψω"
    },
}  # fmt: skip

_NUMBER = r"-?(?:[\d.]+(?:e-?\d+)?|NaN|inf)"
_ROW = rf"\[{_NUMBER}(?:, {_NUMBER})*\]"
_NAME = r"[^\W\d²³ᵀ](?:[^\W²³ᵀ]|[.#])*|\d+(?:\.[^\W\d²³ᵀ]\w*)+"


def format_document(sequence: StepSequence) -> str:
    """Return a document for pdfLaTeX, XeLaTeX or LuaLaTeX, with one paragraph per line."""
    converter = _MathConverter(sequence.symbols)

    def format_line(line: Template) -> str:
        return "".join(
            _escape_text(part)
            if isinstance(part, str)
            else rf"$\displaystyle {converter.convert(str(part.value))}$"
            for part in line
        )

    paragraphs = [
        rf"\section*{{{_escape_text(sequence.title)}}}",
        *map(_escape_text, sequence.notes),
    ]
    for index, step in enumerate(sequence.steps):
        paragraphs.append(rf"\subsection*{{{index}. {format_line(step.title)}}}")
        paragraphs += map(format_line, step.lines)
    if sequence.conclusion:
        paragraphs += [r"\subsection*{Total}", *map(format_line, sequence.conclusion)]
    body = "\n\n".join(paragraphs)
    return (
        f"{_PREAMBLE}{_declare_characters(body)}"
        f"\\begin{{document}}\n\\raggedright\n\n{body}\n\n\\end{{document}}\n"
    )


def _declare_characters(body: str) -> str:
    """Make pdfLaTeX print the code point of a character that it has no glyph for, and go on."""
    return "".join(
        rf"\ifdefined\DeclareUnicodeCharacter\DeclareUnicodeCharacter{{{code:04X}}}"
        rf"{{[U+{code:04X}]}}\fi"
        "\n"
        for code in sorted(set(map(ord, body)))
        if code > 0xFF
    )


def _escape_text(text: str) -> str:
    def escape_character(character: str) -> str:
        if character in _MATH_SYMBOLS:
            return f"${_MATH_SYMBOLS[character]}$"
        return _TEXT_ESCAPES.get(character, character if character.isprintable() else " ")

    return "".join(map(escape_character, text)).replace("$$", "")


class _MathConverter:
    """Typesets the plain notation of `notation.py`. `symbols` are names that must stay literal."""

    def __init__(self, symbols: Iterable[str]) -> None:
        irregular = {
            name for name in symbols if not re.fullmatch(rf"(?:{_NAME})(\[\d+\])*|[\d.]+", name)
        }
        literal = "|".join(map(re.escape, sorted(irregular, key=len, reverse=True))) or "(?!)"
        operand = rf"\((?:{literal})\)|(?:{_NAME})(?:\[[\d,]+\])*"
        self.pattern = re.compile(
            rf"∂(?P<numerator>{operand})/∂(?P<denominator>{operand})"
            rf"|(?P<literal>{literal})"
            rf"|(?<![\w\]])(?P<matrix>\[{_ROW}(?:, {_ROW})*\]|{_ROW})"
            rf"|Σ\((?P<indices>[a-z,]+)\)"
            rf"|\^(?P<exponent>[\w.]+|\([^()]*\))"
            rf"|(?P<mantissa>\d[\d.]*)e(?P<power>-?\d+)"
            rf"|(?P<name>(?!Σ){_NAME})"
            r"|(?P<space>(?<=[\w%]) (?=\w)| (?=\((?:rms|all)\b))"
            r"|(?P<character>.)",
            re.DOTALL,
        )

    def convert(self, formula: str) -> str:
        return self.pattern.sub(self._convert_token, formula)

    def _convert_token(self, token: re.Match[str]) -> str:
        text = token[0]
        match token.lastgroup:
            case "denominator":
                numerator, denominator = map(self.convert, token.group("numerator", "denominator"))
                return rf"\frac{{\partial {numerator}}}{{\partial {denominator}}}"
            case "matrix":
                rows = (
                    map(self.convert, row.split(", "))
                    for row in re.findall(r"[^\[\]]+(?=\])", text)
                )
                body = r" \\ ".join(map(" & ".join, rows))
                return rf"\begin{{bmatrix}} {body} \end{{bmatrix}}"
            case "indices":
                return rf"\sum_{{{token['indices']}}}"
            case "exponent":
                return f"{{}}^{{{self.convert(token['exponent'])}}}"
            case "power":
                return rf"{token['mantissa']}{{\times}}10^{{{token['power']}}}"
            case "name" if name := re.fullmatch(r"([A-Za-zα-ω])([0-9₀-₉]*)", text):
                subscript = unicodedata.normalize("NFKC", name[2])
                letter = self._convert_character(name[1])
                return f"{letter}_{{{subscript}}}" if subscript else letter
            case "space":
                return r"\ "
            case "character":
                return self._convert_character(text)
        return rf"\text{{{_escape_text(text)}}}"

    def _convert_character(self, character: str) -> str:
        if character in _MATH_SYMBOLS:
            return _MATH_SYMBOLS[character] + " "
        if character == "@":
            return r"\mathbin{@}"
        is_plain = character.isascii() and (character.isalnum() or character in " +-=/()[],.:")
        return character if is_plain else rf"\text{{{_escape_text(character)}}}"
