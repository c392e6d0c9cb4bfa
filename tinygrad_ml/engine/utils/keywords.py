"""Rejects another library's arguments, and names the equivalent ones."""

from collections.abc import Callable, Mapping
from functools import wraps


def reject_keywords[**P, R](
    messages: Mapping[str, str],
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Return a decorator that raises TypeError for each keyword in `messages`.

    A message follows "f() takes", and `{}` in it is replaced by the argument's value.
    """

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        @wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            for keyword in kwargs:
                if keyword in messages:
                    message = messages[keyword].format(kwargs[keyword])
                    raise TypeError(f"{function.__name__}() takes {message}")
            return function(*args, **kwargs)

        return call

    return decorate


def reject_extra_arguments[**P, R](
    max_count: int, message: str
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Return a decorator that raises TypeError for more than `max_count` positional arguments.

    `{0}`, `{1}` and so on in `message` are replaced by those arguments.
    """

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        @wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            if len(args) > max_count:
                raise TypeError(f"{function.__name__}() takes {message.format(*args)}")
            return function(*args, **kwargs)

        return call

    return decorate
