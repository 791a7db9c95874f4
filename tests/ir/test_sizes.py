from hypothesis import given, settings
from hypothesis import strategies as st

from ruda_compile.ir.sizes import evaluate, symbol

leaves = st.sampled_from(["a", "b", "c", "2", "3", "4", "12"])
formulas = st.recursive(
    leaves,
    lambda parts: (
        st.builds("({} {} {})".format, parts, st.sampled_from(["+", "-", "*"]), parts)
        | st.builds("({} {} ({} * {}))".format, parts, st.sampled_from(["//", "%"]), leaves, leaves)
    ),
    max_leaves=8,
)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(formulas, st.fixed_dictionaries({name: st.integers(1, 30) for name in "abc"}))
def test_a_size_and_its_text_have_the_value_that_integers_give(formula, values):
    size = eval(formula, {name: symbol(name) for name in values})
    assert evaluate(size, values.__getitem__) == eval(repr(size), dict(values)) == eval(formula, dict(values))


def test_splitting_an_index_and_joining_it_cancels():
    row, length = symbol("row"), symbol("length")
    assert (row // 3 // length) * 3 * length + (row // 3 % length) * 3 + row % 3 == row
