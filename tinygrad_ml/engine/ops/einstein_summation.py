"""`einsum`, decomposed into diagonals, sums and products of two operands."""

import math
import re
from itertools import combinations
from string import ascii_letters
from typing import Any, NamedTuple, overload

from tinygrad_ml.engine.core import primitives as p
from tinygrad_ml.engine.core.types import Array, ArrayLike
from tinygrad_ml.engine.ops.arguments import as_array, reshape_if_needed
from tinygrad_ml.engine.ops.matrices import diagonal
from tinygrad_ml.engine.ops.signatures import (
    T,
)
from tinygrad_ml.engine.tape.metadata import composed

_TERM_PATTERN = r"[a-zA-Z]*(?:\.\.\.[a-zA-Z]*)?"


class _Term(NamedTuple):
    array: Array
    letters: str  # one for each axis


@overload
def einsum(subscripts: str, *operands: T, optimize: bool | str = True) -> T: ...
@overload
def einsum(
    subscripts: str | ArrayLike, *operands: ArrayLike, optimize: bool | str = True
) -> Any: ...
@composed
def einsum(subscripts: str | ArrayLike, *operands: ArrayLike, optimize: bool | str = True) -> Any:
    """Return a sum of products, written in Einstein notation.

    Args:
        subscripts: The axis letters of each operand and of the output, such as `"ij,jk->ik"`.
            Or the first operand of the sublist form, `einsum(a, [0, 1], b, [1, 2], [0, 2])`.
        *operands: One array for each input term of `subscripts`.
        optimize: Ignored: the contraction order is always optimised.

    Returns:
        An array with one axis for each output letter.

    Raises:
        ValueError: If `subscripts` is malformed, or does not match the shapes of the operands.

    >>> import tinygrad_ml as tg
    >>> tg.einsum("ij,ij->i", tg.Value([[1, 2], [3, 4]]), [[1, 1], [0, 1]]).data
    array([3., 4.])
    """
    if not isinstance(subscripts, str):
        subscripts, operands = _convert_sublists((subscripts, *operands))
    terms, output = _parse_subscripts(subscripts, [as_array(operand) for operand in operands])
    sizes = _get_axis_sizes(terms)
    terms = [_drop_broadcast_axes(_take_diagonals(term), sizes) for term in terms]
    while len(terms) > 1:
        terms = _multiply_one_pair(terms, output, sizes)
    result, letters = _sum_unused_axes(terms[0], output)
    return p.transpose(result, tuple(map(letters.index, output)))


def _convert_sublists(args: tuple[Any, ...]) -> tuple[str, tuple[ArrayLike, ...]]:
    """Return the subscripts and the operands of a call in the sublist form."""
    letters = dict(enumerate(sorted(ascii_letters))) | {...: "..."}
    output_sublists = args[-1:] if len(args) % 2 else ()
    try:
        inputs, outputs = (
            ["".join([letters[label] for label in sublist]) for sublist in sublists]
            for sublists in (args[1::2], output_sublists)
        )
    except KeyError, TypeError:
        raise ValueError(
            "einsum needs subscripts such as 'ij,jk->ik', or after each operand a list of axis "
            "labels from 0 to 51"
        ) from None
    return "->".join([",".join(inputs), *outputs]), args[: len(args) - len(outputs) : 2]


def _parse_subscripts(subscripts: str, arrays: list[Array]) -> tuple[list[_Term], str]:
    """Assign a letter to every axis, including those under `...`, and make the output explicit."""
    text = subscripts.replace(" ", "")
    if not re.fullmatch(f"{_TERM_PATTERN}(,{_TERM_PATTERN})*(->{_TERM_PATTERN})?", text):
        raise ValueError(f"einsum needs subscripts such as 'ij,jk->ik', but got {subscripts!r:.60}")
    left, arrow, output = text.partition("->")
    inputs = left.split(",")
    if len(inputs) != len(arrays):
        raise ValueError(f"einsum {text!r} names {len(inputs)} operands, but got {len(arrays)}")

    unused_letters = "".join(letter for letter in ascii_letters if letter not in text)
    terms, longest_ellipsis = [], ""
    for letters, array in zip(inputs, arrays, strict=True):
        ellipsis_ndim = array.ndim - len(letters.replace("...", ""))
        if ellipsis_ndim < 0 or (ellipsis_ndim and "..." not in letters):
            raise ValueError(f"einsum {text!r}: {letters!r} does not fit shape {array.shape}")
        ellipsis_letters = unused_letters[len(unused_letters) - ellipsis_ndim :]
        longest_ellipsis = max(longest_ellipsis, ellipsis_letters, key=len)
        terms.append(_Term(array, letters.replace("...", ellipsis_letters)))

    if not arrow:
        output = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    if longest_ellipsis and "..." not in output:
        raise ValueError(f"einsum {text!r}: the output needs '...' for the axes that have no name")
    if any(output.count(c) > 1 or c not in left for c in output if c.isalpha()):
        raise ValueError(f"einsum {text!r}: each output letter must come once, and from an input")
    return terms, output.replace("...", longest_ellipsis)


def _get_axis_sizes(terms: list[_Term]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for array, letters in terms:
        for letter, size in zip(letters, array.shape, strict=True):
            if sizes.get(letter, 1) == 1:
                sizes[letter] = size
            if size not in (1, sizes[letter]) or size != array.shape[letters.index(letter)]:
                shapes = [term.array.shape for term in terms]
                raise ValueError(f"einsum: axis {letter!r} has different sizes in shapes {shapes}")
    return sizes


def _take_diagonals(term: _Term) -> _Term:
    """Replace the axes of each repeated letter by their diagonal."""
    array, letters = term
    for letter in term.letters:
        while letters.count(letter) > 1:
            first = letters.index(letter)
            array = diagonal(array, 0, first, letters.index(letter, first + 1))
            letters = letters.replace(letter, "", 2) + letter
    return _Term(array, letters)


def _drop_broadcast_axes(term: _Term, sizes: dict[str, int]) -> _Term:
    axes = zip(term.letters, term.array.shape, strict=True)
    letters = "".join(letter for letter, size in axes if size == sizes[letter])
    return _Term(reshape_if_needed(term.array, tuple(sizes[letter] for letter in letters)), letters)


def _sum_unused_axes(term: _Term, required_letters: str) -> _Term:
    axes = tuple(axis for axis, letter in enumerate(term.letters) if letter not in required_letters)
    if not axes:
        return term
    letters = "".join(letter for letter in term.letters if letter in required_letters)
    total = p.reduce_sum(term.array, axes, False)  # which widens integers, unlike np.einsum
    return _Term(
        total if total.dtype == term.array.dtype else p.cast(total, term.array.dtype), letters
    )


def _multiply_one_pair(terms: list[_Term], output: str, sizes: dict[str, int]) -> list[_Term]:
    """Replace the two terms whose product is smallest by that product."""

    def get_other_terms(pair: tuple[int, int]) -> list[_Term]:
        return [term for index, term in enumerate(terms) if index not in pair]

    def get_result_letters(pair: tuple[int, int]) -> str:
        required_letters = output + "".join(term.letters for term in get_other_terms(pair))
        pair_letters = terms[pair[0]].letters + terms[pair[1]].letters
        return "".join(
            letter for letter in dict.fromkeys(required_letters) if letter in pair_letters
        )

    pairs = combinations(range(len(terms)), 2)
    pair = min(
        pairs, key=lambda pair: math.prod(sizes[letter] for letter in get_result_letters(pair))
    )
    a, b, letters = terms[pair[0]], terms[pair[1]], get_result_letters(pair)
    a, b = _sum_unused_axes(a, letters + b.letters), _sum_unused_axes(b, letters + a.letters)
    product = p.contract(a.array, b.array, a.letters, b.letters, letters)
    return [*get_other_terms(pair), _Term(product, letters)]
