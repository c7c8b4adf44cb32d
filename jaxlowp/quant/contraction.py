"""The axes of a matmul: contracting, batch and free, and where they go in the result."""

from typing import NamedTuple

import numpy as np
from jax import lax

from jaxlowp._types import Axes, DimensionNumbers, Precision, Shaped


class Contraction(NamedTuple):
    """`lax.dot_general`'s dimension numbers, for operands of known rank. Pairs are (left, right).

    The result has the batch axes, then the left operand's free axes, then the right one's.
    """

    contracting: tuple[Axes, Axes]
    batch: tuple[Axes, Axes]
    ranks: tuple[int, int]

    @classmethod
    def of(cls, dimension_numbers: DimensionNumbers, left: Shaped, right: Shaped) -> "Contraction":
        """Checks dimension numbers against two arrays."""
        try:
            (a, b), (c, d) = ([tuple(map(int, x)) for x in pair] for pair in dimension_numbers)
        except (TypeError, ValueError):
            raise TypeError(
                "dimension_numbers must be ((lhs_contracting, rhs_contracting), "
                f"(lhs_batch, rhs_batch)), each a sequence of axes, not {dimension_numbers!r}."
            ) from None
        sides = (left.shape, a + c), (right.shape, b + d)
        distinct = all(len(set(axes) & set(range(len(s)))) == len(axes) for s, axes in sides)
        sizes = [[s[axis] for axis in axes] for s, axes in sides] if distinct else None
        if not sizes or len(a) != len(b) or sizes[0] != sizes[1]:
            raise ValueError(
                f"dimension_numbers {dimension_numbers} do not pair up distinct axes of equal size "
                f"in shapes {left.shape} and {right.shape}."
            )
        return cls((a, b), (c, d), (len(left.shape), len(right.shape)))

    @property
    def numbers(self) -> tuple[tuple[Axes, Axes], tuple[Axes, Axes]]:
        return self.contracting, self.batch

    def free(self, side: int) -> Axes:
        used = self.contracting[side] + self.batch[side]
        return tuple(a for a in range(self.ranks[side]) if a not in used)

    def result_axes(self, side: int) -> Axes:
        """The axes of the result that an operand's free axes become."""
        start = len(self.batch[0]) + side * len(self.free(0))
        return tuple(range(start, start + len(self.free(side))))

    def swapped(self) -> tuple["Contraction", Axes]:
        """Swaps the operands. Also returns the permutation that restores the original result."""
        other = Contraction(self.contracting[::-1], self.batch[::-1], self.ranks[::-1])
        return other, (*range(len(self.batch[0])), *other.result_axes(1), *other.result_axes(0))

    def transposed(self) -> tuple["Contraction", Axes]:
        """Transposes the right operand. Also returns the permutation that restores the result."""
        last = self.ranks[1] - 1

        def moved(axes: Axes) -> Axes:
            return tuple({last: last - 1, last - 1: last}.get(a, a) for a in axes)

        contracting, batch = ((left, moved(right)) for left, right in self.numbers)
        other = Contraction(contracting, batch, self.ranks)
        places = dict(zip(other.free(1), other.result_axes(1), strict=True))
        before = range(len(self.batch[0] + self.free(0)))
        return other, (*before, *(places[a] for a in moved(self.free(1))))

    def left_gradient(self) -> tuple["Contraction", Axes]:
        """The matmul for the left operand's gradient, and the permutation of its result."""
        shared = tuple(range(len(self.batch[0])))
        rank = len(shared + self.result_axes(0) + self.result_axes(1))
        contracting = self.result_axes(1), self.free(1)
        back = Contraction(contracting, (shared, self.batch[1]), (rank, self.ranks[1]))
        by_right = [a for _, a in sorted(zip(*self.contracting[::-1], strict=True))]
        return back, inverse((*self.batch[0], *self.free(0), *by_right))

    def right_gradient(self) -> tuple["Contraction", Axes]:
        """The matmul for the right operand's gradient, and the permutation of its result."""
        shared = tuple(range(len(self.batch[0])))
        rank = len(shared + self.result_axes(0) + self.result_axes(1))
        contracting = self.free(0), self.result_axes(0)
        back = Contraction(contracting, (self.batch[0], shared), (self.ranks[0], rank))
        by_left = [b for _, b in sorted(zip(*self.contracting, strict=True))]
        return back, inverse((*self.batch[1], *by_left, *self.free(1)))

    def mapped(self, left: bool, right: bool) -> tuple["Contraction", int]:
        """Adds a leading axis to either operand or both. Also returns its axis in the result."""
        contracting, batch = (
            (tuple(a + left for a in pair[0]), tuple(a + right for a in pair[1]))
            for pair in self.numbers
        )
        ranks = self.ranks[0] + left, self.ranks[1] + right
        if left and right:
            return Contraction(contracting, ((0, *batch[0]), (0, *batch[1])), ranks), 0
        wider = Contraction(contracting, batch, ranks)
        return wider, wider.result_axes(int(right))[0]


class ProductConfig(NamedTuple):
    """A product's axes, its `lax.dot_general` precision, and the dtype of its result."""

    axes: Contraction
    precision: Precision
    dtype: np.dtype


def swapped_precision(precision: Precision) -> Precision:
    """The precision of the same matmul with its operands swapped."""
    if isinstance(precision, lax.DotAlgorithm):  # which is a tuple too
        return precision._replace(
            lhs_precision_type=precision.rhs_precision_type,
            rhs_precision_type=precision.lhs_precision_type,
            lhs_component_count=precision.rhs_component_count,
            rhs_component_count=precision.lhs_component_count,
        )
    return precision[::-1] if isinstance(precision, tuple) else precision


def inverse(order: Axes) -> Axes:
    """The transposition that undoes another."""
    return tuple(sorted(range(len(order)), key=order.__getitem__))
