"""A teacher with the student's vocabulary and another chat template, against transformers in float64."""

import shutil

import pytest
import torch
from support import oracle
from support.runs import chat, edit_json, inject
from support.servers import Vllm
from support.templates import template_text
from transformers import AutoTokenizer

from tt_ext.teacher.teacher import Teacher
from tt_ext.training.on_policy import Rollouts
from tt_ext.training.replay import replay

ROW = chat("Name a colour", "Red, for one.")
# It ends a turn with <|endoftext|>, where the student's ends it with <|im_end|>.
OWN = (
    "{% for m in messages %}[{{ m.role }}]\n{{ m.content }}<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]\n{% endif %}"
)
STUDENT_STOP, TEACHER_STOP = 2, 0


@pytest.fixture
def teacher(toys, tmp_path):
    folder = shutil.copytree(toys.teacher, tmp_path / "teacher")
    (folder / "chat_template.jinja").write_text(OWN)
    return folder


@pytest.fixture
def samples(monkeypatch):
    """The documents that on-policy steps train on."""
    found, replace = [], Rollouts.replace_answers

    def recorded(*arguments):
        batches, metrics = replace(*arguments)
        found.extend(doc for batch in batches for doc in batch)
        return batches, metrics

    monkeypatch.setattr(Rollouts, "replace_answers", recorded)
    return found


def prompt_of(folder, **options):
    return AutoTokenizer.from_pretrained(folder).apply_chat_template(
        ROW["messages"][:1], add_generation_prompt=True, return_dict=False, **options
    )


def logits_of(folder, answer, **options):
    tokens = torch.tensor([[*prompt_of(folder, **options), *answer]])
    return oracle.load(folder)(tokens).logits[0, -len(answer) - 1 : -1].detach()


def kd_loss(student, teacher, answer, top_k=None):
    teachers = logits_of(teacher, answer)
    teachers[:, [STUDENT_STOP, TEACHER_STOP]] = teachers[:, [TEACHER_STOP, STUDENT_STOP]]
    students = logits_of(student, answer)
    if top_k:
        order = teachers.argsort(-1, descending=True)
        students, teachers = (
            torch.cat([x[:, :top_k], x[:, top_k:].logsumexp(-1, keepdim=True)], -1)
            for x in (students.gather(1, order), teachers.gather(1, order))
        )
    return pytest.approx(oracle.divergence(students, teachers).mean().item(), rel=2e-5)


def answer_ids(toys):
    return [*AutoTokenizer.from_pretrained(toys.student).encode(ROW["messages"][1]["content"]), STUDENT_STOP]


@pytest.mark.parametrize("kind", ["live", "cached", "top-k", "served"])
def test_it_reads_its_own_template_and_its_stop_token_teaches_the_students(
    run, toys, teacher, serve, capsys, kind
):
    settings, top_k = [run.data([ROW]), f"teacher={teacher}", "max_steps=1"], 300 if kind == "top-k" else None
    if kind == "served":
        settings.append(f"teacher_url={serve(Vllm, teacher).url}")
    elif kind != "live":
        settings.append(run.cache(*settings, f"teacher_cache_top_k={top_k}"))
        shutil.move(teacher, moved := teacher.with_name("moved"))
        teacher = moved
    assert run(*settings).steps[0]["kd_loss"] == kd_loss(toys.student, teacher, answer_ids(toys), top_k)
    assert "template" not in "".join(
        line for line in capsys.readouterr().out.splitlines() if "Warning" in line
    )


def test_it_reads_a_sample_after_its_own_prompt(run, toys, teacher, samples):
    settings = (f"teacher={teacher}", "on_policy={fraction: 1, max_new_tokens: 6}", "max_steps=1")
    (line,) = run(run.data([ROW]), *settings).steps
    assert line["kd_loss"] == kd_loss(
        toys.student, teacher, samples[0].tokens[samples[0].supervised].tolist()
    )


def test_one_template_can_be_set_for_both(run, toys, teacher):
    file = toys.student / "chat_template.jinja"
    (line,) = run(
        run.data([ROW]), f"teacher={teacher}", f"tokenizer.chat_template={file}", "max_steps=1"
    ).steps
    logits = [
        logits_of(each, answer_ids(toys), chat_template=file.read_text()) for each in (toys.student, teacher)
    ]
    assert line["kd_loss"] == pytest.approx(oracle.divergence(*logits).mean().item(), rel=2e-5)


def test_a_replay_gets_the_teachers_logits_of_the_run(run, teacher, monkeypatch):
    seen, output = [], Teacher.output

    def recorded(*arguments):
        seen.append((states := output(*arguments))[0].logits())
        return states

    monkeypatch.setattr(Teacher, "output", recorded)
    folder = run(run.data([ROW]), f"teacher={teacher}", inject("student_nan", step=2)).folder
    of_run = seen[0]
    seen.clear()
    replay(folder / "incidents/step_2", [])
    torch.testing.assert_close(seen[0], of_run)


def test_qwen3_samples_from_its_generation_prompt_and_copies_of_a_row_differ(run, toys, tmp_path, samples):
    (file := tmp_path / "qwen3.jinja").write_text(template_text("qwen3"))
    settings = (
        run.data([ROW] * 8),
        f"tokenizer.chat_template={file}",
        "on_policy={fraction: 1, max_new_tokens: 6}",
    )
    settings += ("dataset.packed=False", "batch_size=8", "epochs=2")
    run(*settings)
    expected = prompt_of(toys.student, chat_template=file.read_text())
    assert [doc.tokens[~doc.supervised].tolist() for doc in samples] == [expected] * 16
    straight = [tuple(doc.tokens) for doc in samples]
    assert len(set(straight)) == 16

    samples.clear()
    run(*settings, "max_steps=1", into="broken")
    run(*settings, "resume_from_checkpoint=True", into="broken")
    assert [tuple(doc.tokens) for doc in samples] == straight


def test_a_sample_ends_with_the_teachers_context_and_is_counted(run, toys, teacher, samples, capsys):
    shutil.copy(toys.student / "chat_template.jinja", teacher)
    context = len(prompt_of(teacher)) + 4
    edit_json(teacher / "config.json", lambda fields: fields.update(max_position_embeddings=context))
    (line,) = run(run.data([ROW]), f"teacher={teacher}", "on_policy.fraction=1", "max_steps=1").steps
    assert (len(samples[0].tokens), line["over_teacher_limit"]) == (context, 1)
    assert "Warning" not in capsys.readouterr().out
