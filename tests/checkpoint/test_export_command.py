import pytest
import torch
import transformers
from support.runs import ALL_WEIGHTS, demo_chats, weights_in

from tt_ext.cli import main


@pytest.mark.parametrize("trained", [ALL_WEIGHTS, "save_adapter_weights_only=True"])
def test_any_checkpoint_becomes_the_model_that_a_run_ending_there_exports(run, trained):
    settings = (
        run.data(demo_chats(6)),
        "val_data=0.3",
        "run_val_every_n_steps=1",
        "keep_last_n_checkpoints=null",
        trained,
    )
    output = run(*settings, "max_steps=3")
    best = min(output.validations[1:], key=lambda line: line["val_loss"])["step"]
    for choice, step in {"1": 1, "best": best}.items():
        target = run.root / f"exported_{choice}"
        main(["export", str(output.folder), "--step", choice, "--to", str(target)])
        expected = run(*settings, f"max_steps={step}", "save_adapter_weights_only=False").weights
        torch.testing.assert_close(weights_in(target), expected, rtol=0, atol=0)
    assert transformers.AutoTokenizer.from_pretrained(target).chat_template


def test_mistakes_are_named_and_write_nothing(run, toys, capsys):
    folder, target = str(run().folder), run.root / "model"
    mistakes = {
        "the choices are best, last, 2": ["--step", "1", "--to", str(target)],
        "none is best": ["--step", "best", "--to", str(target)],
        "exists already": ["--to", folder],
        "has changed": ["--to", str(target), f"model.source={toys.teacher}"],
    }
    for message, arguments in mistakes.items():
        with pytest.raises(SystemExit):
            main(["export", folder, *arguments])
        assert message in capsys.readouterr().err
        assert not target.exists()
