"""A job changes the garbage collector's settings only while it runs."""

import gc

import pytest

from export_model.errors import InputError
from export_model.kinds import TRANSFORMERS, Request
from export_model.options import Options
from export_model.workflow.jobs import export_request


@pytest.fixture
def frozen_heap():
    """This replaces conftest.py's, which hides the count of frozen objects."""
    gc.freeze()


@pytest.mark.parametrize("thresholds", [(500, 9, 8), (0, 10, 10)])
@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_failed_job_restores_the_settings(tmp_path, thresholds, is_frozen):
    original = gc.get_threshold()
    gc.set_threshold(*thresholds)
    if not is_frozen:
        gc.unfreeze()
    before = gc.get_threshold(), gc.get_freeze_count() > 0
    (tmp_path / "empty").mkdir()
    try:
        with pytest.raises(InputError, match="config"):
            request = Request(kind=TRANSFORMERS, model=str(tmp_path / "empty"))
            export_request(request, Options(), tmp_path / "out")
        assert (gc.get_threshold(), gc.get_freeze_count() > 0) == before
    finally:
        gc.freeze()
        gc.set_threshold(*original)
