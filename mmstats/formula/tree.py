"""An expression as a tree of frozen nodes, in which every name has been resolved.

``log(age / k)`` is ``Call(Builtin("log"), (Operator("/", (ColumnRef("age"), Given("k"))),))``.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

# Keyword arguments in the order typed. The name "**" marks a mapping to unpack.
Keywords = tuple[tuple[str, "Syntax"], ...]


class Syntax:
    """The parent of all nodes."""

    def __reduce__(self) -> tuple[Any, ...]:
        # The default takes more of the stack for each level, and a long sum is a deep tree.
        return type(self), tuple(vars(self).values())


@dataclass(frozen=True)
class ColumnRef(Syntax):
    """A column of the data."""

    name: str


@dataclass(frozen=True)
class Constant(Syntax):
    """A literal."""

    value: Any


@dataclass(frozen=True)
class Given(Syntax):
    """A value or a function of the caller's, which the `Expression` holds under this name."""

    name: str


@dataclass(frozen=True)
class Builtin(Syntax):
    """A function or a value that every formula has, such as "log", "np.where" or "pi"."""

    name: str


@dataclass(frozen=True)
class Call(Syntax):
    """``function(*args, **keywords)``."""

    function: Syntax
    args: tuple[Syntax, ...]
    keywords: Keywords = ()


@dataclass(frozen=True)
class Attribute(Syntax):
    """``owner.name``."""

    owner: Syntax
    name: str


@dataclass(frozen=True)
class Method(Syntax):
    """``owner.name(*args, **keywords)``."""

    owner: Syntax
    name: str
    args: tuple[Syntax, ...]
    keywords: Keywords = ()


@dataclass(frozen=True)
class Operator(Syntax):
    """One of ``vocabulary.OPERATORS``, or a chain of comparisons: ``a < b <= c`` has the symbol "<,<="."""

    symbol: str
    args: tuple[Syntax, ...]


@dataclass(frozen=True)
class Learned(Syntax):
    """A transform that learns from the rows. What it learned is the `Expression`'s ``states[index]``."""

    kind: str
    args: tuple[Syntax, ...]
    keywords: Keywords
    index: int = field(compare=False)


@dataclass(frozen=True)
class Opaque(Syntax):
    """Python that has no node, such as a lambda, and cannot be saved. In it ``_arg(i)`` is ``args[i]``."""

    code: str
    args: tuple[Syntax, ...]


def children(node: Syntax) -> tuple[Syntax, ...]:
    """The nodes directly below, in the order of their evaluation."""
    match node:
        case Call(first, args, keywords) | Method(first, _, args, keywords):
            return first, *args, *(value for _, value in keywords)
        case Learned(_, args, keywords):
            return *args, *(value for _, value in keywords)
        case Operator(_, args) | Opaque(_, args):
            return args
        case Attribute(owner):
            return (owner,)
    return ()


def walk(*roots: Syntax, stop: Callable[[Syntax], bool] | None = None) -> Iterator[Syntax]:
    """Every node, each before its children, but none below a node for which ``stop`` is true."""
    pending = list(reversed(roots))
    while pending:
        node = pending.pop()
        yield node
        if not (stop and stop(node)):
            pending += reversed(children(node))


def depth(node: Syntax) -> int:
    """The number of nodes on the longest path down."""
    count, layer = 0, [node]
    while layer:
        count, layer = count + 1, [child for parent in layer for child in children(parent)]
    return count


def columns_in(*roots: Syntax) -> tuple[str, ...]:
    """The columns read, once each."""
    return tuple(dict.fromkeys(node.name for node in walk(*roots) if isinstance(node, ColumnRef)))


def as_power(node: Syntax) -> tuple[Syntax, int]:
    """Read I(x**2) and I(x * x) as x and 2."""
    match node:
        case Call(Builtin("I"), [inner]):
            return as_power(inner)
        case Operator("**", [inner, Constant(int(times) | float(times))]) if times >= 1 and times % 1 == 0:
            base, power = as_power(inner)
            return base, int(times) * power
        case Operator("*", [left, right]):
            (base, power), (other, more) = as_power(left), as_power(right)
            if base == other:
                return base, power + more
    return node, 1
