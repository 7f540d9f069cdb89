import logging

import pytest
from helpers import parse

from export_model.errors import InputError
from export_model.passes.base import NodePass, run_passes
from export_model.passes.cleanup.no_ops import RemoveNoOps

TEXT = "(float[2] x) => (float[2] y) { a = Identity(x) y = Relu(a) }"


class Decline(NodePass):
    name = "decline"

    def rewrite(self, node):
        return self.declined("activations", node, "it is fast already")


def test_each_pass_and_each_decision_is_logged(caplog):
    with caplog.at_level(logging.DEBUG, "export_model"):
        (decision,) = run_passes(parse(TEXT), [RemoveNoOps(), Decline()])
    assert decision.reason == "it is fast already"
    for phrase in ("no-ops changed the graph", "it is fast already", "decline changed nothing"):
        assert phrase in caplog.text


def test_our_errors_are_not_wrapped():
    class Refuse(Decline):
        def rewrite(self, node):
            raise InputError("It cannot be done.", "Do something else.")

    with pytest.raises(InputError, match="Do something else"):
        run_passes(parse(TEXT), [Refuse()])
