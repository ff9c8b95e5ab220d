import torch
from tests.recipes.tiny_kd import ROW, set_up, trained_weights


def test_update_is_the_gradient_of_the_mean_loss(tmp_path):
    recipe = set_up(tmp_path)
    recipe.save_checkpoint = lambda *args, **kwargs: None
    trained = [p for p in recipe._model.parameters() if p.requires_grad]
    losses = recipe._loss_step({key: torch.tensor([ids]) for key, ids in ROW.items()})
    gradients = torch.autograd.grad(sum(losses) / 2, trained)
    before = trained_weights(recipe)

    recipe.train()

    expected = torch.cat([gradient.flatten() for gradient in gradients])
    torch.testing.assert_close(before - trained_weights(recipe), expected)
