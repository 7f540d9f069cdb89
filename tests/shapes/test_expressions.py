"""Conditions are read from files, so evaluating one must be safe."""

import pytest

from export_model.shapes.expressions import Expression


@pytest.mark.parametrize(
    "text", ["__import__('os').getcwd()", "n.real", "[n]", "open(n)", "lambda: 1", "'a' * n", ""]
)
def test_a_condition_from_a_file_is_never_run_as_code(text):
    with pytest.raises(ValueError, match="not arithmetic on sizes"):
        Expression(text)


def test_a_condition_cannot_take_forever():
    assert Expression("9 ** 9 ** 9 ** n > 0").at({"n": 9}) is None
