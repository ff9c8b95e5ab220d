"""Hub revisions, against the real hub client reading a cache on disk, offline."""

import dataclasses

import pytest
from huggingface_hub import constants
from support.runs import CONFIG

from tt_ext.config.loading import load_config
from tt_ext.config.sources import with_pinned_revisions, with_students_tokenizer_revision
from tt_ext.errors import UserError
from tt_ext.runtime import hub

OLD, NEW = "a" * 40, "b" * 40


def new_process():
    hub._commits.clear()
    hub.download_files.cache_clear()


@pytest.fixture
def publish(tmp_path, monkeypatch):
    def publish(repo, commit, branch="main"):
        root = tmp_path / f"models--{repo.replace('/', '--')}"
        for name in (
            f"snapshots/{commit}/config.json",
            f"snapshots/{commit}/model.safetensors",
            f"refs/{branch}",
        ):
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(commit)

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    publish("our/student", OLD)
    publish("our/teacher", OLD)
    yield publish
    new_process()


def config(*overrides, **revisions):
    found = load_config(CONFIG, ["student=our/student", "teacher=our/teacher", *overrides])
    blocks = {key: getattr(found, key) | {"revision": revision} for key, revision in revisions.items()}
    return with_students_tokenizer_revision(dataclasses.replace(found, **blocks))


def commits(pinned):
    return [block.get("revision") for block in (pinned.model, pinned.tokenizer, pinned.teacher_model)]


def test_one_process_reads_one_commit(publish):
    assert hub.model_folder("our/student").name == OLD
    publish("our/student", NEW)
    assert (
        hub.model_folder("our/student", weights=True).name == hub.downloaded_folder("our/student").name == OLD
    )
    assert hub.model_folder("our/student", revision=NEW).name == NEW


def test_a_resume_stays_on_the_recorded_commit_and_says_that_the_branch_moved(publish, capsys):
    first, record = with_pinned_revisions(config(), None)
    assert commits(first) == [OLD] * 3
    publish("our/student", NEW)
    new_process()
    assert with_pinned_revisions(config(), record) == (first, record)
    (warning,) = capsys.readouterr().out.splitlines()
    assert f"our/student has moved to commit {NEW}" in warning
    assert commits(with_pinned_revisions(config(), None)[0]) == [NEW, NEW, OLD]


def test_only_another_revision_or_source_beats_the_record(publish):
    publish("our/teacher", OLD, "v1")
    _, record = with_pinned_revisions(config(teacher_model="v1"), None)
    for repo, branch in (("our/teacher", "v1"), ("our/teacher", "main"), ("their/teacher", "main")):
        publish(repo, NEW, branch)
    new_process()
    configs = (
        config(teacher_model="v1"),
        config(),
        config(teacher_model="main"),
        config("teacher=their/teacher"),
    )
    assert [commits(with_pinned_revisions(each, record)[0])[2] for each in configs] == [OLD, OLD, NEW, NEW]


def test_the_tokenizer_follows_the_student_unless_it_is_another(publish):
    assert config(model="v1").tokenizer["revision"] == "v1"
    assert config(model="v1", tokenizer="v2").tokenizer["revision"] == "v2"
    assert config("tokenizer.source=our/teacher", model="v1").tokenizer.get("revision") is None


def test_a_folder_and_a_cached_teacher_need_no_hub(publish, tmp_path):
    local = config(f"student={tmp_path}", "teacher=never/downloaded", "teacher_cache=cache")
    assert with_pinned_revisions(local, None) == (local, {})
    with pytest.raises(UserError, match="is a local folder, so it has no revision 'v1'"):
        hub.model_folder(str(tmp_path), revision="v1")
    with pytest.raises(UserError, match="its revision 'v9'"):
        with_pinned_revisions(config(model="v9"), None)
