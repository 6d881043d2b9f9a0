import operator

import onnx_ir as ir
from hypothesis import given, settings
from hypothesis import strategies as st

from onnx_memopt.ops.dims import broadcast, ceil_div, dim, maximum, minimum, symbol, unknown


def length(name, hint):
    return symbol(hint, ir.Value(name=name), 0)


A, B = length("a", 6), length("b", 6)


def test_equal_hints_prove_nothing():
    assert A != B
    assert unknown(6) != unknown(6)
    assert broadcast(A, B) not in (A, B)


def test_the_same_size_written_twice_is_equal():
    assert (A + 1) * (B + 2) == B * A + 2 * A + B + 2
    assert broadcast(A, broadcast(B, dim(1))) == broadcast(B, A)
    assert ceil_div(ceil_div(A, 2), 2) == ceil_div(A, 4)
    assert minimum(A, A + 3) == A


def test_division_is_exact_only_if_it_is_so_at_every_size():
    assert ((A * B + 1) * A * 384).divided_exactly((A * B + 1) * 64) == 6 * A
    assert A.divided_exactly(dim(2)) is None
    assert A.divided_exactly(B) is None


def test_a_runaway_expression_becomes_loose_and_keeps_its_hint():
    size = A
    for _ in range(1000):
        size = maximum(size - B, 0) + 7
    assert (size.is_loose, size.hint) == (True, 1006)


OPERATORS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (minimum, min),
    (maximum, max),
]
LEAVES = st.one_of(st.integers(-9, 9), st.sampled_from("ab"))
TREES = st.recursive(
    LEAVES,
    lambda tree: st.one_of(
        st.tuples(st.sampled_from(OPERATORS), tree, tree),
        st.tuples(
            st.sampled_from([(operator.floordiv,) * 2, (operator.mod,) * 2]),
            tree,
            st.integers(1, 8),
        ),
    ),
    max_leaves=12,
)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(TREES, st.integers(0, 50), st.integers(0, 50))
def test_simplifying_keeps_the_value(tree, a, b):
    leaves = {"a": (length("a", a), a), "b": (length("b", b), b)}

    def both(part):
        if not isinstance(part, tuple):
            return leaves.get(part) or (dim(part), part)
        (symbolic, plain), left, right = part[0], both(part[1]), both(part[2])
        return symbolic(left[0], right[0]), plain(left[1], right[1])

    size, number = both(tree)
    assert size.hint == number


def test_a_length_broadcasts_with_its_capped_self_only_where_the_cap_is_idle():
    assert broadcast(A, minimum(A, 10**9)) == A
    assert broadcast(minimum(A, 1), A) != minimum(A, 1)
    assert broadcast(A, minimum(A, B)) != A
    assert broadcast(B, minimum(A, 512)) != B


def test_deep_sizes_that_share_their_parts_compare_at_once():
    def deep(size):
        for divisor in range(2, 22):
            size = minimum(maximum(size, divisor), size + 1 - size // divisor * 3, 99 - size)
        return size

    length = unknown(7)
    assert deep(length) == deep(length) != deep(length + 1)
