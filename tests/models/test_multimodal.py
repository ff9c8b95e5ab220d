"""The text model of a multimodal checkpoint, and adapters that also cover its towers."""

import shutil

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from support import hf_oracle, oracle
from support.building import built
from support.families import write_tiny
from support.hf_oracle import ROWS
from support.runs import PLAIN_SGD, Toys, edit_json

from tools.model_check import load_for_text
from tt_ext.errors import UserError


def load(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )


def kd_loss(toys, student, teacher):
    logits = (hf_oracle.logits(model, toys.student) for model in (student, teacher))
    return oracle.divergence(*logits).mean().item()


def write_adapter(folder, base, **settings):
    config = peft.LoraConfig(**{"r": 4, "target_modules": "all-linear"} | settings)
    model = peft.get_peft_model(load(base), config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(0.05 * torch.randn_like(parameter))
    model.save_pretrained(folder)
    assert any("lora_A" in name and ".vis" in name for name, _ in model.named_parameters())
    return model.eval()


def test_qwen3_vl_teaches_a_text_student_live_and_cached(run, toys):
    teacher = write_tiny(run.root / "teacher", "qwen3_vl")
    given = (f"teacher={teacher}", run.data(ROWS), "max_steps=1")
    expected = [kd_loss(toys, hf_oracle.load(toys.student), load(teacher))]
    assert run(*given).column("kd_loss") == pytest.approx(expected, rel=1e-4)
    assert run(*given, run.cache(*given)).column("kd_loss") == pytest.approx(expected, rel=1e-4)


# In turn: a thinker beside speech models, and models that ask for an image, its token types, or a tower's device.
@pytest.mark.parametrize("model_type", ["qwen2_5_omni", "blip-2", "molmo2", "qwen2_audio"])
def test_other_layouts_give_the_loss_of_transformers(run, model_type):
    folder = write_tiny(run.root / "model", model_type)
    output = run(f"student={folder}", "teacher=null", "kd_ratio=0", run.data(ROWS), "max_steps=1")
    expected = F.cross_entropy(*oracle.supervised_logits(load_for_text(folder), folder, ROWS))
    assert output.column("loss") == pytest.approx([expected.item()], rel=1e-5)


def test_an_encoder_decoder_is_refused(toys, tmp_path):
    teacher = shutil.copytree(toys.teacher, tmp_path / "teacher")
    transformers.T5Config().save_pretrained(teacher)
    with pytest.raises(UserError, match="an encoder-decoder model"):
        built(Toys(toys.student, teacher), tmp_path)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("gemma3", {"modules_to_save": ["multi_modal_projector"]}),
        # It runs as a text-only class, with other names than the adapter's. `proj` is also a convolution.
        ("qwen3_5", {"target_modules": ["down_proj", "qkv", "proj"], "use_dora": True}),
    ],
)
def test_an_adapter_on_towers_and_text_teaches_trains_and_is_exported_whole(run, toys, model_type, settings):
    base, adapter = write_tiny(run.root / "base", model_type), run.root / "adapter"
    start = write_adapter(adapter, base, **settings)
    output = run(f"student={adapter}", f"teacher={adapter}", run.data(ROWS), *PLAIN_SGD, "max_steps=1")
    class_loss = F.cross_entropy(*oracle.supervised_logits(start, base, ROWS))
    assert output.column("class_loss") == pytest.approx([class_loss.item()], rel=1e-5)
    assert output.column("kd_loss") == pytest.approx([0], abs=1e-6)

    trained = peft.PeftModel.from_pretrained(load(base), output.folder / "adapter").merge_and_unload()
    final, before = load(output.folder / "final").state_dict(), start.merge_and_unload().state_dict()
    torch.testing.assert_close(final, trained.state_dict(), atol=1e-5, rtol=0)
    changed = {name for name in final if not torch.allclose(final[name], before[name], atol=1e-5)}
    assert changed and all("language_model" in name or "lm_head" in name for name in changed)


def test_an_adapter_with_a_tower_is_refused_on_a_base_that_has_none(run, toys):
    adapter = run.root / "adapter"
    write_adapter(adapter, write_tiny(run.root / "base", "gemma3"))
    text_only = str(write_tiny(run.root / "text", "gemma3_text"))
    edit_json(
        adapter / "adapter_config.json", lambda config: config.update(base_model_name_or_path=text_only)
    )
    with pytest.raises(UserError, match="which its base model does not have"):
        built(Toys(toys.student, adapter), run.root)
