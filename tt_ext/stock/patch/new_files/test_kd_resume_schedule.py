import pytest
from tests.recipes.tiny_kd import ROW, set_up


def test_resumed_run_continues_the_schedule(tmp_path):
    set_up(tmp_path, [ROW] * 2, epochs=2).train()
    files = {
        "adapter_checkpoint": "epoch_0/adapter_model.pt",
        "recipe_checkpoint": "recipe_state/recipe_state.pt",
    }

    resumed = set_up(
        tmp_path, [ROW] * 2, epochs=2, resume_from_checkpoint=True, checkpointer=files
    )

    # Half way down the cosine.
    assert resumed._optimizer.param_groups[0]["lr"] == pytest.approx(0.5)
