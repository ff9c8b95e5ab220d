import torch
from tests.recipes.tiny_kd import ROW, set_up, trained_weights
from torchtune.modules import loss


def test_chunked_losses_are_zero_without_labels():
    logits, labels = list(torch.randn(8, 1, 2, 5)), torch.full((1, 16), -100)
    assert loss.CEWithChunkedOutputLoss()(logits, labels) == 0
    assert loss.ReverseKLWithChunkedOutputLoss()(logits, logits, labels) == 0
    assert loss.SymmetricKLWithChunkedOutputLoss()(logits, logits, labels) == 0


def test_step_without_labels_leaves_the_weights_finite(tmp_path):
    recipe = set_up(tmp_path, [{**ROW, "labels": [-100] * 16}])
    recipe.save_checkpoint = lambda *args, **kwargs: None
    recipe.train()
    assert trained_weights(recipe).isfinite().all()
