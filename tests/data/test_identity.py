"""A recorded run is told from today's data: the same tokens, the same rows under changed rules, or other data."""

import dataclasses
import itertools
import json
import shutil

import pytest
from support.building import prepared
from support.runs import CONFIG, chat, write_lines

from tt_ext.config import components
from tt_ext.config.loading import load_config
from tt_ext.config.secrets import without_secrets
from tt_ext.data.chat.encoder import RowEncoder
from tt_ext.data.identity import DataIdentity, compare, held_out_change
from tt_ext.data.loader import Cursor, DataLoader, DistributedBatchSampler
from tt_ext.data.samples import Encoded, document

ROWS = [chat(f"Question {n}", "yes " * (1 + n % 7)) for n in range(40)]
START = Cursor()


class Runs:
    """Prepares data as a run does, under rules that a test may change."""

    def __init__(self, toys, root, monkeypatch):
        self.toys, self.root, self.monkeypatch = toys, root, monkeypatch
        self.encode, self.caches = RowEncoder.__call__, itertools.count()

    def data(
        self, rows=ROWS, *overrides, recorded=None, name="rows.jsonl", rule=lambda row, encoded: encoded
    ):
        self.monkeypatch.setenv("TT_EXT_CACHE", str(self.root / f"cache_{next(self.caches)}"))
        self.monkeypatch.setattr(RowEncoder, "__call__", lambda own, row: rule(row, self.encode(own, row)))
        file = write_lines(self.root / name, rows)
        settings = [f"data={file}", "val_data=0.25", "tokenizer.max_seq_len=128", *overrides]
        self.config = load_config(CONFIG, self.toys.settings("unused", *settings))
        tokenizer = components.instantiate("tokenizer", self.config.tokenizer)
        return prepared(self.config, tokenizer, self.root / "scratch", recorded=recorded)

    def recorded(self, data, is_old=False):
        """Through JSON. The first two releases stored the counts, and a digest of the tokens."""
        record = json.loads(json.dumps({"data": data.summary, "config": without_secrets(self.config)}))
        if not is_old:
            return DataIdentity.from_run({}, record["data"]["identity"])
        del record["data"]["identity"]
        record["data"]["unsupervised"] += record["data"]["prompts"]  # as an off-policy run counted them
        return DataIdentity.from_run(record, data.train.digest)


@pytest.fixture
def runs(toys, tmp_path, monkeypatch):
    return Runs(toys, tmp_path, monkeypatch)


def doubled(_row, encoded):
    twice = [document([*doc.tokens] * 2, [*doc.supervised] * 2) for doc in encoded.documents]
    return encoded if encoded.documents[0].is_prompt else encoded._replace(documents=twice)


def dropping(text):
    return lambda row, encoded: Encoded([]) if text in json.dumps(row.sample.messages) else encoded


def rows_of(corpus):
    return {int(corpus[n].origin.rpartition(" ")[2]) for n in range(len(corpus))}


both_ages = pytest.mark.parametrize("is_old", [False, True])


@both_ages
def test_the_same_tokens_resume_exactly_wherever_and_however_they_are_stored(runs, is_old):
    recorded = runs.recorded(runs.data(), is_old)
    now = runs.data([row | {"id": 1} for row in ROWS], recorded=recorded, name="moved.jsonl").identity
    assert compare(recorded, now, START).verdict == "same"
    assert held_out_change(recorded, now) is None


@both_ages
def test_changed_rules_go_on_from_the_same_share_of_the_epoch(runs, is_old):
    before = runs.data()
    recorded, packs = runs.recorded(before, is_old), len(before.train)
    now = runs.data(recorded=recorded, rule=doubled)
    assert len(now.train) > 1.5 * packs
    assert rows_of(now.held_out) == rows_of(before.held_out)
    assert held_out_change(recorded, now.identity) is None
    loader = DataLoader(now.train, DistributedBatchSampler(1, 0, 1), 1, 0, None)
    # The second record is that of a run that has been resumed once, but has saved no checkpoint since.
    again = DataIdentity.from_run({"data": now.summary}, before.train.digest)
    for record, done in itertools.product((recorded, again), (0, packs // 2, packs - 1, packs)):
        comparison = compare(record, now.identity, Cursor(0, done, done))
        assert comparison.verdict == "changed_rules"
        left = loader.steps_left(comparison.cursor, 1)
        assert 0 <= left - len(now.train) * (packs - done) / packs < 1


@both_ages
@pytest.mark.parametrize(
    ("rows", "overrides", "cause"),
    [
        (ROWS[1:], (), "it had 40 rows, and has 39"),
        (ROWS[::-1], (), "the data has changed"),
        (ROWS, ("tokenizer.max_seq_len=64",), "tokenizer.max_seq_len has changed: it was 128, and is 64"),
        (ROWS, ("dataset.train_on_input=True",), "dataset.train_on_input has changed: it was not set"),
        (ROWS, ("dataset.packed=False",), "dataset.packed has changed"),
        (ROWS, ("val_data=0.5",), "val_data has changed"),
        (ROWS, ("teacher_prompt=Be brief.",), "teacher_prompt has changed"),
    ],
)
def test_other_rows_and_settings_are_named(runs, is_old, rows, overrides, cause):
    recorded = runs.recorded(runs.data(), is_old)
    comparison = compare(recorded, runs.data(rows, *overrides, recorded=recorded).identity, START)
    assert comparison.verdict == "other" and cause in comparison.message


def test_one_edited_row_is_other_data_and_a_moved_file_is_not(runs):
    recorded = runs.recorded(runs.data())
    edited = runs.data([*ROWS[:-1], chat("Question 39", "no")], recorded=recorded)
    assert "holds other rows" in compare(recorded, edited.identity, START).message
    moved = runs.data(recorded=recorded, name="moved.jsonl", rule=doubled)
    assert compare(recorded, moved.identity, START).verdict == "changed_rules"


def test_an_old_run_must_have_the_same_sources(runs):
    recorded = runs.recorded(runs.data(), is_old=True)
    now = runs.data(recorded=recorded, name="other.jsonl", rule=doubled)
    assert "rows.jsonl, and is " in compare(recorded, now.identity, START).message


def test_an_old_run_that_was_told_a_files_name_goes_on_with_its_text(runs, tmp_path):
    before = runs.data(ROWS, "teacher_prompt=Any text")
    (file := tmp_path / "prompt.txt").write_text("Be brief.")
    runs.config = dataclasses.replace(runs.config, teacher_prompt=str(file))
    recorded = runs.recorded(before, is_old=True)
    now = runs.data(ROWS, f"teacher_prompt={file}", recorded=recorded)
    assert compare(recorded, now.identity, START).verdict == "changed_rules"


def test_an_edited_template_is_no_change_of_rules(runs, toys, tmp_path):
    folder = shutil.copytree(toys.student, tmp_path / "student")
    recorded = runs.recorded(runs.data(ROWS, f"student={folder}"))
    template = folder / "chat_template.jinja"
    template.write_text("Hello. " + template.read_text())
    comparison = compare(recorded, runs.data(ROWS, f"student={folder}", recorded=recorded).identity, START)
    assert (comparison.verdict, comparison.message) == (
        "other",
        "the tokenizer or its chat template has changed",
    )


def test_no_trained_row_is_held_out_when_rules_drop_other_rows(runs):
    before = runs.data(rule=dropping("Question 1"))
    recorded = runs.recorded(before)
    for _ in range(2):  # The resumed run's own record gives the same rows again.
        now = runs.data(recorded=recorded, rule=dropping('Question 7"'))
        assert rows_of(now.held_out) == rows_of(before.held_out) - {8}
        assert rows_of(now.train.corpus) == set(range(1, 41)) - rows_of(before.held_out) - {8}
        recorded = runs.recorded(now)
    assert rows_of(runs.data(rule=dropping('Question 7"')).held_out) & rows_of(before.train.corpus)


@pytest.mark.parametrize("is_first_release", [False, True])
def test_the_rows_that_an_old_run_held_out_are_found_from_its_counts(runs, is_first_release):
    rows = [chat("Unanswered"), chat("Too long " * 200, "yes"), *ROWS]
    before = runs.data(rows, rule=dropping("Unanswered" if is_first_release else "nothing"))
    recorded = runs.recorded(before, is_old=True)
    if is_first_release:
        del recorded.summary["prompts"]
    now = runs.data(rows, recorded=recorded, rule=doubled)
    assert rows_of(now.held_out) == rows_of(before.held_out)


def test_an_old_run_whose_held_out_rows_cannot_be_told_holds_out_none(runs):
    recorded = runs.recorded(runs.data(rule=dropping("Question 1")), is_old=True)
    now = runs.data(recorded=recorded)
    assert now.held_out is None and len(now.train.corpus) == 40
    assert "does not validate" in compare(recorded, now.identity, START).message
    assert "cannot be told" in held_out_change(recorded, now.identity)
    assert runs.data(recorded=runs.recorded(now)).held_out is None


def test_evaluation_gets_the_rows_that_the_run_held_out_or_a_cause(runs):
    before = runs.data()
    recorded, held = runs.recorded(before), rows_of(before.held_out)
    more = runs.data([*ROWS, *(chat(f"New {n}", "no") for n in range(20))], recorded=recorded)
    assert rows_of(more.held_out) == held and held_out_change(recorded, more.identity) is None
    edited = [chat("Other", "no") if n == min(held) else row for n, row in enumerate(ROWS, 1)]
    for rows in (ROWS[::-1], ROWS[1:], edited):
        assert "the data has changed" in held_out_change(
            recorded, runs.data(rows, recorded=recorded).identity
        )


def test_the_rows_of_one_of_torchtunes_data_sets_are_hashed_before_they_are_tokenised(runs, tmp_path):
    def hash_of(text, *overrides):
        file = write_lines(tmp_path / f"{text}.jsonl", [{"text": f"{text} {n}"} for n in range(8)])
        block = {"_component_": "torchtune.datasets.text_completion_dataset", "source": "json"}
        dataset = f"dataset={json.dumps(block | {'data_files': str(file)})}"
        return runs.data([], "~dataset", dataset, "data=null", *overrides).identity.rows

    assert hash_of("sky") == hash_of("sky", "dataset.add_eos=False") != hash_of("sea")
