"""Whole runs of stages, on toys."""

import json
import os
import re
import shutil
import signal
from unittest import mock

import pytest
import torch
import transformers
from support.exports import read_by_transformers
from support.processes import TUNE, execute, started, wait_for
from support.runs import demo_chats, edit_json, weights_in, write_lines

from tt_ext import api
from tt_ext.answers.measuring import Measurer
from tt_ext.cli import main
from tt_ext.errors import UserError
from tt_ext.guard.toys import write_toy
from tt_ext.runtime import files
from tt_ext.stages import configs
from tt_ext.training import prune

PRUNED, Q4_0 = "prune.intermediate_size=64", ("qat.scheme=q4_0", "qat.calibration_tokens=256")
NOT_EVALUATED = "val_data=null"


def names_in(folder):
    return sorted(path.name for path in folder.iterdir() if not path.name.startswith("."))


def checksums(folder):
    return {
        str(x.relative_to(folder)): files.checksum(x) for x in folder.rglob("*") if x.suffix == ".safetensors"
    }


def kl_by_transformers(model, teacher, chats, tokenizer):
    """The mean over the chats, of the mean over each one's answer."""
    means = []
    for chat in chats:
        prompt = tokenizer.apply_chat_template(chat[:-1], add_generation_prompt=True, return_dict=False)
        tokens = torch.tensor(
            [tokenizer.apply_chat_template(chat, return_dict=False)[:-1]]
        )  # up to the end token
        with torch.no_grad():
            q, p = (x(tokens).logits[0, len(prompt) - 1 : -1].log_softmax(-1) for x in (model, teacher))
        means.append((p.exp() * (p - q)).sum(-1).mean().item())
    return sum(means) / len(means)


def test_all_stages_with_their_report_and_plot(compress, big, toys, tmp_path, capsys):
    settings = [PRUNED, *Q4_0, "prune.samples=100", f"evaluate.models.small={toys.student}"]
    with mock.patch.object(prune, "prune_to_best_shape", wraps=prune.prune_to_best_shape) as pruning:
        result = compress(*settings)
    folder, models = compress.folder, result.models
    assert compress.steps == [1, 2, 1, 2]
    assert names_in(folder) == [
        "compress.json",
        "distill",
        "final",
        "final.gguf",
        "pruned",
        "qat",
        "report.html",
    ]
    assert compress.run_json("distill")["student"] == str(folder / "pruned")
    assert compress.run_json("qat")["student"] == str(folder / "distill/final")
    assert list(models) == ["teacher", "pruned", "distilled", "rounded", "quantized", "small"]

    # No stage has seen a held-out row.
    generations = json.loads((folder / "qat/evaluation.json").read_text())["generations"]
    held = [demo_chats()[int(each["origin"].split()[-1]) - 1]["messages"] for each in generations]
    tokenizer = transformers.AutoTokenizer.from_pretrained(big)
    read = [tokenizer.decode(doc.tokens) for documents in pruning.call_args.args[2:4] for doc in documents]
    assert (len(held), len(read)) == (8, 72)
    assert not any(
        chat[-1]["content"] in text and chat[-2]["content"] in text for chat in held for text in read
    )
    identities = [compress.run_json(stage)["data"]["identity"] for stage in ("distill", "qat")]
    assert identities[0]["held_out_rows"] == identities[1]["held_out_rows"]

    # Each figure is that of the file, as transformers reads it.
    teacher = read_by_transformers(big, big)
    paths = {
        "pruned": folder / "pruned",
        "distilled": folder / "distill/final",
        "quantized": result.gguf_file,
    }
    for name, path in paths.items():
        kl = kl_by_transformers(read_by_transformers(path, folder / "pruned"), teacher, held, tokenizer)
        assert models[name]["means"]["kl"] == pytest.approx(kl, rel=1e-3)
        assert (
            models[name]["bytes"] == (path if path.is_file() else path / "model.safetensors").stat().st_size
        )
    assert models["teacher"]["bytes"] == (big / "model.safetensors").stat().st_size
    assert checksums(result.model_dir) == checksums(folder / "qat/final")

    page = result.report.read_text()
    assert re.findall(r'id="kl-(\w+)"', page) == list(models)
    assert all((folder / link).is_file() for link in re.findall(r'<a href="([^"]+)"', page))

    # The other commands take the folder too.
    main(["report", str(folder), "--output", str(tmp_path / "again.html")])
    assert "Compression report" in (tmp_path / "again.html").read_text()
    api.export(folder, to=tmp_path / "again.gguf")
    assert (tmp_path / "again.gguf").read_bytes() == result.gguf_file.read_bytes()
    assert (
        api.evaluate(compress.config, settings).means["after"]["perplexity"]
        == models["quantized"]["perplexity"]
    )


class StopsAt:
    def __init__(self, count):
        self.left = count

    def on_step(self, _metrics):
        self.left -= 1
        if not self.left:
            os.kill(os.getpid(), signal.SIGTERM)


@pytest.mark.soak
def test_a_stopped_run_goes_on_with_its_own_defaults_to_the_same_model(compress, tmp_path, monkeypatch):
    settings = [PRUNED, "qat.scheme=q8_0", NOT_EVALUATED]
    whole = compress(*settings, f"output_dir={tmp_path / 'whole'}")
    with pytest.raises(UserError, match=r"(?s)Run the same command to go on.*stage qat") as stop:
        compress(*settings, callbacks=[StopsAt(3)])
    assert stop.value.exit_status == 128 + signal.SIGTERM
    assert not (compress.folder / "final").exists()

    monkeypatch.setattr(configs, "_QAT_LR", 0.1)  # as after an upgrade
    monkeypatch.setattr(configs, "_RECOVERY_LR", 0.1)
    result = compress(*settings, "enable_activation_checkpointing=False")
    assert compress.steps == [2]
    assert result.gguf_file.read_bytes() == whole.gguf_file.read_bytes()
    compress(*settings, "save_every_n_steps=7")
    assert compress.steps == []


@pytest.mark.slow
def test_a_changed_setting_redoes_its_stage_and_the_later_ones_and_loses_nothing(compress):
    settings, folder = [PRUNED, "qat.scheme=q8_0", NOT_EVALUATED], compress.folder
    first = compress(*settings).gguf_file.read_bytes()
    before = set(checksums(folder).values())
    (folder / "final/notes.txt").write_text("mine")

    with pytest.raises(UserError, match="Stopped"):
        compress(*settings, "compress.distill.optimizer.lr=2e-4", callbacks=[StopsAt(1)])
    assert not {"final", "final.gguf", "qat", "report.html"} & set(names_in(folder))
    assert "pruned_earlier" not in names_in(folder)
    assert compress(*settings, "compress.distill.optimizer.lr=2e-4").gguf_file.read_bytes() != first
    assert compress.steps == [2, 1, 2]
    assert before < set(checksums(folder).values())
    assert (folder / "final_earlier/notes.txt").read_text() == "mine"

    assert compress(*settings).gguf_file.read_bytes() == first
    assert compress.steps == []

    result = compress(PRUNED, NOT_EVALUATED)
    assert (compress.steps, result.gguf_file) == ([], None)
    assert checksums(result.model_dir) == checksums(folder / "distill/final")
    assert not {"final.gguf", "qat"} & set(names_in(folder))


@pytest.mark.soak
def test_a_finished_pruning_that_no_longer_fits_is_made_anew(compress, tmp_path):
    teacher = shutil.copytree(compress.lines["teacher"], tmp_path / "teacher")
    compress.lines |= {"teacher": str(teacher), "prune": compress.lines["prune"] | {"params": "90%"}}

    def shape_after(*overrides):
        config = json.loads((compress(NOT_EVALUATED, *overrides).model_dir / "config.json").read_text())
        assert compress.steps
        return config["hidden_size"], config["intermediate_size"]

    assert shape_after("prune.intermediate_size=120") == (64, 120)
    assert shape_after("prune.intermediate_size=120", "prune.params=90%")[0] < 64
    compress.lines["prune"]["params"] = "80%"
    assert any(width % 32 for width in shape_after())
    assert not any(width % 32 for width in shape_after("qat.scheme=q8_0"))
    edit_json(teacher / "generation_config.json", lambda config: config.update(eos_token_id=[2, 7]))
    shape_after("qat.scheme=q8_0")
    assert 7 in json.loads((compress.folder / "final/generation_config.json").read_text())["eos_token_id"]


@pytest.mark.soak
def test_an_edited_chat_template_starts_the_stages_anew(compress, big, tmp_path):
    template = shutil.copyfile(big / "chat_template.jinja", tmp_path / "mine.jinja")
    settings = [PRUNED, NOT_EVALUATED, f"tokenizer.chat_template={template}"]
    compress(*settings)
    template.write_text("Be brief." + template.read_text())
    assert (compress(*settings).model_dir / "chat_template.jinja").read_text().startswith("Be brief.")
    assert compress.steps == [1, 2]


@pytest.mark.soak
def test_what_would_fail_after_the_results_are_renamed_is_refused_first(compress, tmp_path):
    settings = [NOT_EVALUATED, f"prune.output={tmp_path / 'elsewhere'}"]
    final = compress(PRUNED, *settings).model_dir
    before = names_in(compress.folder)
    for overrides, message in {
        ("prune.num_hidden_layers=1",): "holds another pruning",
        (PRUNED, f"teacher={final}"): "which this run would replace",
        (PRUNED, f"evaluate.models.old={final}"): "which this run would replace",
    }.items():
        with pytest.raises(UserError, match=message):
            compress(*overrides, *settings)
    assert names_in(compress.folder) == before


@pytest.mark.soak
def test_more_steps_train_on_and_other_rows_or_weights_start_anew(compress, tmp_path):
    data, student = write_lines(tmp_path / "rows.jsonl", demo_chats(20)), write_toy(tmp_path / "student")
    settings = [f"student={student}", f"data={data}", NOT_EVALUATED]
    first = checksums(compress(*settings).model_dir)
    compress(*settings, "max_steps=3")
    assert compress.steps == [3]
    assert checksums(compress.folder / "distill/final_earlier") == first

    data.rename(moved := tmp_path / "moved.jsonl")
    settings += [f"data={moved}", "max_steps=3"]
    compress(*settings)
    assert compress.steps == []
    write_lines(moved, demo_chats(21))
    compress(*settings)
    assert compress.steps == [1, 2, 3]
    write_toy(student, seed=5)
    compress(*settings)
    assert compress.steps == [1, 2, 3]


@pytest.mark.soak
@pytest.mark.parametrize("scheme", ["q4_0", "w4a16"])
def test_quantization_alone(compress, scheme):
    result = compress(f"qat.scheme={scheme}", "qat.calibration_tokens=1024")
    assert list(result.stage_dirs) == ["qat"]
    assert list(result.models) == ["teacher", "rounded", "quantized"]
    assert 0 < result.models["quantized"]["means"]["kl"] < result.models["rounded"]["means"]["kl"]
    assert (result.gguf_file is None) == (scheme == "w4a16")


@pytest.mark.soak
def test_a_given_adapter_is_distilled_and_then_quantized(compress, run, tmp_path):
    adapter = run(f"student={write_toy(tmp_path / 'base', intermediate_size=64)}").folder / "adapter"
    for file in adapter.glob("tokenizer*"):
        file.unlink()
    result = compress(f"student={adapter}", *Q4_0)
    assert list(result.models) == ["teacher", "student", "distilled", "rounded", "quantized"]
    assert all("kl" in model["means"] for model in result.models.values())


@pytest.mark.soak
def test_from_a_cached_teacher_and_with_its_checkpoints_deleted(compress, tmp_path):
    settings = [PRUNED, "qat.scheme=w4a16", "qat.calibration_tokens=0", "teacher_cache=${output_dir}/cache"]
    api.cache_teacher(compress.config, settings)
    first = compress(*settings)
    assert (
        weights_in(api.export(compress.config, settings, to=tmp_path / "again").path).keys()
        == weights_in(first.model_dir).keys()
    )
    for stage in ("distill", "qat"):
        shutil.rmtree(compress.folder / stage / "checkpoints")
    again = compress(*settings)
    assert compress.steps == []
    assert again.models["quantized"]["means"]["kl"] == pytest.approx(
        first.models["quantized"]["means"]["kl"], rel=0.02
    )


def test_a_stage_that_does_harm_gives_no_final_model(compress, toys):
    def loses_after_training(*, completion, **_):
        return float(completion != "trained")

    def local(measurer, name, model, original=Measurer.local):
        found = original(measurer, name, model)
        if name == "after":
            found.answers = [answer._replace(content="trained") for answer in found.answers]
        return found

    overrides = {"student": toys.student, "evaluate.metrics": [loses_after_training]}
    with mock.patch.object(Measurer, "local", local), pytest.raises(UserError, match="distill made it worse"):
        api.compress(compress.config, overrides)
    assert not (compress.folder / "final").exists()
    assert weights_in(compress.folder / "distill/final")
    assert "The stage distill did harm" in (compress.folder / "report.html").read_text()


@pytest.mark.soak
def test_training_that_diverges_ends_the_run_and_a_lower_rate_starts_it_anew(compress):
    with pytest.raises(UserError, match=r"(?s)made the student worse.*compress.distill.KEY"):
        compress(PRUNED, *Q4_0, "optimizer.lr=0.1")
    assert not {"final", "qat"} & set(names_in(compress.folder))
    assert compress(PRUNED, *Q4_0).gguf_file.is_file()
    assert compress.steps == [1, 2, 1, 2]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            ["qat.scheme=q4_0", "compress.qat.model={lora_rank: 4, use_dora: true}"],
            "stage qat cannot run.*DoRA",
        ),
        (["evaluate.models.peer=no_such_folder"], "evaluate.models.peer"),
        (["compress.distill.tokenizer.max_seq_len=32"], "would hold out other rows"),
    ],
)
def test_a_late_refusal_comes_before_pruning(compress, overrides, message):
    with pytest.raises(UserError, match=message):
        compress(PRUNED, *overrides)
    assert names_in(compress.folder) == []


@pytest.mark.parametrize("name", ["final/model.txt", "distill/notes.txt", "report.html"])
def test_what_it_did_not_write_is_left_alone(compress, name):
    (file := compress.folder / name).parent.mkdir(parents=True)
    file.write_text("mine")
    with pytest.raises(UserError, match="another output_dir"):
        compress(PRUNED, NOT_EVALUATED)
    assert names_in(compress.folder) == [name.partition("/")[0]]
    assert file.read_text() == "mine"


def test_check_finds_that_the_pruned_model_could_not_be_written_as_gguf(
    compress, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr("tt_ext.cli.check.check_fits", lambda *_, **__: None)
    teacher = write_toy(tmp_path / "gelu", intermediate_size=128, hidden_act="gelu")
    with pytest.raises(SystemExit):
        main(["check", "--json", "--config", compress.config, f"teacher={teacher}", PRUNED, *Q4_0])
    checks = json.loads(capsys.readouterr().out)["checks"]
    assert [(x["stage"], x["name"]) for x in checks if x["status"] == "failed"] == [("qat", "export")]
    assert not compress.folder.exists()


@pytest.mark.soak
def test_the_plan_has_each_stage_and_their_sums(compress, capsys):
    main(["plan", "--json", "--gpu=h100", "--price=2", "--config", compress.config, PRUNED, *Q4_0])
    plan = json.loads(capsys.readouterr().out)
    assert list(plan["stages"]) == ["prune", "distill", "qat"]
    assert plan["hours"] == pytest.approx(sum(x["speed_estimate"]["hours"] for x in plan["stages"].values()))
    assert plan["cost"] == pytest.approx(2 * plan["hours"])
    assert plan["stages"]["qat"]["peak"] > plan["stages"]["distill"]["peak"]
    assert not compress.folder.exists()


@pytest.mark.soak
def test_the_shipped_config_on_two_ranks_goes_on_after_a_kill(big, tmp_path):
    folder = tmp_path / "out"
    arguments = ["tt_ext/compress", "--config", "cpu_360M_compress", f"teacher={big}", f"output_dir={folder}"]
    with started([*TUNE, *arguments]) as process:
        wait_for(folder / "qat/run.json", process)
        os.killpg(process.pid, signal.SIGKILL)
    distilled = checksums(folder / "distill")
    output = execute([*TUNE, "--standalone", "--nproc_per_node=2", *arguments])
    assert output.count("It is finished already") == 2
    assert checksums(folder / "distill") == distilled
    assert json.loads((folder / "qat/run.json").read_text())["ranks"] == 2
    assert read_by_transformers(folder / "final.gguf", folder / "pruned").num_parameters() > 0

    fresh = execute(
        [*TUNE, "--standalone", "--nproc_per_node=2", *arguments, f"output_dir={tmp_path / 'fresh'}"]
    )
    assert fresh.count("The model is in") == 1
    assert checksums(tmp_path / "fresh/pruned") == checksums(folder / "pruned")
