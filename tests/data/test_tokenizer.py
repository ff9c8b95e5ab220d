import json
import shutil

import transformers
from support.runs import chat

from tt_ext.data import hf_tokenizer, torchtune_datasets
from tt_ext.training.on_policy import Rollouts


def copy_with_ends(source, folder, **ends):
    """`ends` gives the eos_token_id of config.json or generation_config.json."""
    shutil.copytree(source, folder)
    for name, ids in ends.items():
        file = folder / f"{name}.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {"eos_token_id": ids}))
    return folder


def test_every_configured_end_token_stops_and_a_borrowed_template_brings_the_teacher_s(toys, tmp_path):
    student = copy_with_ends(toys.student, tmp_path / "student", config=7, generation_config=[8, 9])
    teacher = copy_with_ends(toys.teacher, tmp_path / "teacher", config=None, generation_config=[10])
    tokenizer = hf_tokenizer(str(student))
    tokenizer.borrow_template(teacher, "teacher")
    assert tokenizer.stop_tokens == [tokenizer.eos_id, 7, 8, 9]

    (student / "chat_template.jinja").unlink()
    tokenizer = hf_tokenizer(str(student))
    tokenizer.borrow_template(teacher, "teacher")
    assert tokenizer.stop_tokens == [tokenizer.eos_id, 7, 8, 9, 10]


def test_an_on_policy_sample_stops_on_the_second_end_token(run, toys, tmp_path, monkeypatch):
    batches, replace = [], Rollouts.replace_answers
    monkeypatch.setattr(Rollouts, "replace_answers", lambda *a: batches.append(replace(*a)) or batches[-1])
    settings = (run.data([chat("Name a colour", "Red.")]), "on_policy={fraction: 1, max_new_tokens: 12}")

    def sampled(student):
        run(*settings, "max_steps=1", f"student={student}", into=f"run-{student.name}")
        ((doc,),) = batches[-1][0]
        return doc.tokens[doc.supervised].tolist()

    whole = sampled(toys.student)
    assert len(whole) == 12
    ends = [hf_tokenizer(str(toys.student)).eos_id, whole[4]]
    stopped = sampled(copy_with_ends(toys.student, tmp_path / "two-ends", generation_config=ends))
    assert stopped == whole[: whole.index(whole[4]) + 1]


def test_a_mistral_tokenizer_loads_beside_mistral_common(toys, tmp_path, monkeypatch):
    folder = shutil.copytree(toys.student, tmp_path / "mistral")
    (folder / "config.json").write_text(json.dumps({"model_type": "mistral"}))
    (folder / "tekken.json").write_text("{}")
    auto = transformers.models.auto.tokenization_auto
    monkeypatch.setitem(auto.TOKENIZER_MAPPING_NAMES, "mistral", "MistralCommonBackend")
    monkeypatch.setattr(
        "transformers.integrations.mistral.tokenizer.is_mistral_common_available", lambda: True
    )
    assert auto._use_mistral_format(folder)
    assert hf_tokenizer(str(folder)).encode("Red.") == hf_tokenizer(str(toys.student)).encode("Red.")


def test_the_revision_picks_the_folder(toys, tmp_path, monkeypatch):
    folders = {None: toys.student, "v2": copy_with_ends(toys.student, tmp_path / "v2", generation_config=[9])}
    monkeypatch.setattr("tt_ext.data.chat.tokenizer.model_folder", lambda source, revision: folders[revision])
    assert 9 in hf_tokenizer("owner/name", revision="v2").stop_tokens
    assert 9 not in hf_tokenizer("owner/name").stop_tokens


def test_the_stored_name_of_a_torchtune_data_set_has_no_password(tokenizer):
    block = {"_component_": "my.dataset", "data_files": "https://kim:hunter2@example.com/chats.json"}
    (part,) = torchtune_datasets.dataset_spec([], block, tokenizer).parts
    assert "example.com/chats.json" in part.name
    assert "hunter2" not in part.name
