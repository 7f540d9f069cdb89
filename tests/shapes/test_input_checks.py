import pytest

from export_model import InputError
from export_model.shapes.input_checks import check_size


@pytest.mark.parametrize(
    ("size", "rule", "suggested"),
    [(3, {}, 8), (17, {}, 16), (23, {}, 24), (23, {"limit": 23}, 16), (10, {"minimum": 9}, 16)],
)
def test_the_size_that_is_suggested_is_one_that_the_model_takes(size, rule, suggested):
    with pytest.raises(InputError, match=f"Try width={suggested}"):
        check_size("width", size, rule | {"multiple": 8}, "The call has that")
