"""Reading the licence in a checkpoint's model card."""

import pytest

from export_model.models.checkpoints.hub import Repository


@pytest.mark.parametrize(
    ("card", "expected"),
    [
        (b"\xef\xbb\xbf---\r\nlicense: mit\r\n---\r\ncaf\xe9", {"license": "mit"}),
        (b"---\nlicense: [mit, other]\nlicense_name: x\n---\n", {"license": ["mit", "other"], "license_name": "x"}),
        (b"---\nlicense: [\n---\n", {}),
        (b"# No metadata", {}),
    ],
)  # fmt: skip
def test_the_licence_comes_from_the_source_card(tmp_path, card, expected):
    (tmp_path / "README.md").write_bytes(card)
    assert Repository("model", tmp_path).license() == expected
