"""The check behind `make sweep-models` passes a model that is right, and fails one that is not."""

from tools.model_check import check_model_type
from tt_ext.models import backbone


def test_a_head_without_its_scale_is_found_wrong(tmp_path, monkeypatch):
    def check(name):
        (tmp_path / name).mkdir()
        return check_model_type("cohere", tmp_path / "checkpoints", tmp_path / name)

    assert check("right").outcome == "packed"
    monkeypatch.setattr(backbone, "scale_and_cap", lambda logits, *_: logits)
    assert check("wrong").outcome == "WRONG"
