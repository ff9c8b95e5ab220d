import numpy as np
import pytest
import torch
from support.runs import chat, write_lines

from tt_ext.data import auto_dataset, hf_tokenizer, tokenising
from tt_ext.data.batch import Batch
from tt_ext.data.corpus import pack
from tt_ext.data.row_selection import Holdout
from tt_ext.data.samples import document
from tt_ext.errors import UserError


def ids(length, start=3):
    return {"input_ids": list(range(start, start + length))}


@pytest.mark.parametrize("seed", range(30))
def test_every_document_is_in_one_pack_and_none_overflows(seed):
    rng = np.random.RandomState(seed)
    capacity = int(rng.randint(2, 300))
    lengths = rng.randint(1, rng.randint(1, capacity) + 2, rng.randint(1, 400))
    order, ends = pack(lengths.tolist(), capacity)
    assert sorted(order) == list(range(len(lengths)))
    assert all(0 < lengths[numbers].sum() <= capacity for numbers in np.split(order, ends[:-1]))


@pytest.mark.parametrize(("capacity", "median"), [(512, 150), (2048, 200), (8192, 900)])
def test_packs_are_98_percent_full(capacity, median):
    lengths = np.random.RandomState(0).lognormal(np.log(median), 0.6, 5000).astype(int).clip(2, capacity)
    _, ends = pack(lengths.tolist(), capacity)
    assert lengths.sum() / (len(ends) * capacity) >= 0.98


def test_no_target_crosses_a_boundary_and_labels_shift_once():
    batch = Batch.of([document([5, 6, 7], [1] * 3), document([8, 9, 10], [1] * 3)], torch.device("cpu"))
    assert batch.tokens[0, batch.loss_indices].tolist() == [5, 6, 8, 9]
    assert batch.targets.tolist() == [6, 7, 9, 10]
    assert batch.positions.tolist() == [[0, 1, 2, 0, 1, 2]]


def test_a_pack_for_a_stock_recipe_has_no_label_at_a_boundary(toys, tmp_path):
    file = write_lines(tmp_path / "a.jsonl", [ids(3), ids(3)])
    (item,) = auto_dataset(hf_tokenizer(str(toys.student), 8), str(file), packed=True)
    assert item["labels"].tolist() == [-100, 4, 5, -100, 4, 5, -100, -100]
    assert item["seq_lens"].tolist() == [3, 3, 2]


@pytest.mark.parametrize(
    ("rule", "targets", "said"),
    [("split", 120, "1 split"), ("truncate", 59, "1 truncated"), ("drop", 0, "1 dropped")],
)
def test_a_sample_of_over_twice_the_pack(toys, tmp_path, capsys, rule, targets, said):
    file = write_lines(tmp_path / "a.jsonl", [ids(121), ids(2, 300)])
    packs = auto_dataset(hf_tokenizer(str(toys.student), 60), str(file), packed=True, overlong=rule)
    labels = sorted(n for item in packs for n in item["labels"].tolist() if n != -100)
    assert labels == [*range(4, 4 + targets), 301]
    assert said in capsys.readouterr().out


def test_workers_keep_the_order_and_name_a_bad_row(answers, tmp_path, monkeypatch):
    monkeypatch.setattr(tokenising, "_ROWS_PER_TASK", 5)
    rows = [chat("n", str(number)) for number in range(60)]
    assert answers(write_lines(tmp_path / "a.jsonl", rows)) == [f"{n}<|im_end|>" for n in range(60)]
    with pytest.raises(UserError, match="row 61"):
        answers(write_lines(tmp_path / "a.jsonl", [*rows, {}]))


def test_rows_are_tokenised_once_until_the_file_changes(answers, tmp_path, monkeypatch):
    calls, encode = [], tokenising._encode
    monkeypatch.setattr(tokenising, "_encode", lambda *task: calls.append(1) or encode(*task))
    for answer in "aab":
        assert answers(write_lines(tmp_path / "a.jsonl", [chat("n", answer)])) == [f"{answer}<|im_end|>"]
    assert len(calls) == 2


def test_held_out_rows_are_not_trained_on_even_in_part(toys, tmp_path):
    file = write_lines(tmp_path / "a.jsonl", [ids(30, 3 + 30 * n) for n in range(10)])
    corpus = auto_dataset(hf_tokenizer(str(toys.student), 8), str(file)).packs.corpus
    parts = Holdout.draw(corpus, 0.2).split(corpus)
    trained, held = ({part[n].origin for n in range(len(part))} for part in parts)
    assert (len(trained), len(held), trained & held) == (8, 2, set())
