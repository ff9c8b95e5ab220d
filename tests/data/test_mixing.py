"""Data sets mix by `weight`."""

import json
from collections import Counter

import pytest
from support.runs import assert_same_weights, chat, write_lines

from tt_ext.data import hf_tokenizer
from tt_ext.data.loader import Cursor, DataLoader, DistributedBatchSampler
from tt_ext.errors import UserError


@pytest.fixture
def mixed(prepare, toys, tmp_path):
    tokenizer = hf_tokenizer(str(toys.student), 128)
    big = write_lines(tmp_path / "big.jsonl", [chat(f"Big {n}", "yes " * (1 + n % 5)) for n in range(90)])
    small = write_lines(tmp_path / "small.jsonl", [chat(f"Small {n}", "no") for n in range(10)])

    def data(weights, *overrides, second=None):
        blocks = [{"source": str(big)}, second or {"source": str(small)}]
        blocks = [
            block | ({} if w is None else {"weight": w}) for block, w in zip(blocks, weights, strict=True)
        ]
        return prepare([], tokenizer, "~dataset", f"dataset={json.dumps(blocks)}", "data=null", *overrides)

    return data


def origins(packs):
    return [doc.origin.rpartition("/")[2] for n in range(len(packs)) for doc in packs[n]]


def test_weights_are_shares_of_an_epochs_rows_and_repeats_are_reported(mixed, capsys):
    data = mixed([3, 1])
    seen = Counter(origins(data.train))
    assert Counter(count for origin, count in seen.items() if "big" in origin) == {1: 75}
    assert Counter(count for origin, count in seen.items() if "small" in origin) == {2: 5, 3: 5}
    assert [(e["rows_per_epoch"], e["repeated"], e["left_out"]) for e in data.summary["mix"]] == [
        (75, 0, 15),
        (25, 15, 0),
    ]
    said = capsys.readouterr().out
    assert "the next 75 of its 90 rows, so 2 epochs see them all" in said and "repeated, 2.50 times" in said
    assert data.summary["fill"] > 0.85
    assert any(
        len({doc.origin.partition(",")[0] for doc in data.train[n]}) == 2 for n in range(len(data.train))
    )
    assert mixed([0.75, 0.25], "seed=5").train.digest == data.train.digest != mixed([1, 1]).train.digest


def test_each_epoch_takes_the_next_rows_from_any_step_and_on_any_number_of_ranks(mixed):
    data = mixed([3, 7])

    def steps(cursor, ranks):
        samplers = [DistributedBatchSampler(6 // ranks, rank, ranks) for rank in range(ranks)]
        loaders = [DataLoader(mixed([3, 7]).train, sampler, 1, 0, None) for sampler in samplers]
        for _ in range(loaders[0].steps_left(cursor, 3)):
            taken = [loader.take(cursor) for loader in loaders]
            cursor = Cursor.from_json(taken[0][1].to_json())
            yield cursor, sorted(doc.origin for (documents,), _ in taken for doc in documents)

    whole = list(steps(Cursor(), 1))
    for epoch in range(3):
        seen = [origin for cursor, step in whole if cursor.epoch == epoch for origin in step]
        assert (len(seen), sum("big" in origin for origin in seen)) == (100, 30)
    big = Counter(origin for _, step in whole for origin in step if "big" in origin)
    assert Counter(big.values()) == {1: 90}
    middle = len(whole) // 2
    assert list(steps(whole[middle][0], 3)) == whole[middle + 1 :]
    # Checks of the tokens, and of a teacher cache, cover the later epochs too.
    assert len(data.corpora[0]) == len(data.everything) == 100


def test_a_mix_resumes_exactly_in_a_later_epoch_from_a_teacher_cache(run, tmp_path):
    big = write_lines(tmp_path / "big.jsonl", [chat(f"Big {n}", "yes " * (1 + n)) for n in range(6)])
    small = write_lines(tmp_path / "small.jsonl", [chat(f"Small {n}", "no") for n in range(2)])
    blocks = [{"source": str(big), "weight": 1}, {"source": str(small), "weight": 3}]
    blocks = [block | {"packed": False} for block in blocks]
    settings = ["~dataset", f"dataset={json.dumps(blocks)}", "data=null", "batch_size=4", "lr_scheduler=null"]
    settings.append(run.cache(*settings))
    straight = run(*settings, "epochs=3", "max_steps=null")
    run(*settings, "max_steps=3", into="broken")
    resumed = run(*settings, "epochs=3", "max_steps=null", "resume_from_checkpoint=True", into="broken")
    assert_same_weights(resumed, straight)
    tokens = straight.column("tokens")
    assert len(tokens) == 6 and len({sum(tokens[step : step + 2]) for step in (0, 2, 4)}) > 1


def test_without_weights_a_list_is_concatenated(mixed):
    data = mixed([None, None])
    assert (data.train.corpus.numbers.tolist(), data.summary["mix"]) == (list(range(100)), None)


def test_a_weight_of_0_does_not_repeat_the_other_data_set(mixed):
    assert sorted(origins(mixed([0, 1]).train)) == sorted(f"small.jsonl, row {n}" for n in range(1, 11))


def test_no_repeated_row_is_held_out(mixed):
    data = mixed([1, 9], "val_data=0.3")
    assert not set(origins(data.train)) & set(origins(data.validation))
    assert len(origins(data.validation)) == len(set(origins(data.validation))) == 30


def test_an_unshuffled_mix_is_even_and_the_same_for_any_number_of_ranks(mixed):
    packs = mixed([1, 1], "shuffle=False", "dataset[0].packed=False", "dataset[1].packed=False").train

    def first_step(ranks):
        samplers = [DistributedBatchSampler(12 // ranks, rank, ranks) for rank in range(ranks)]
        steps = [DataLoader(packs, sampler, 1, None, None).take(Cursor())[0] for sampler in samplers]
        return sorted(doc.origin for (documents,) in steps for doc in documents)

    assert first_step(1) == first_step(3)
    assert sum("small" in origin for origin in first_step(1)) == 6


def test_one_of_torchtunes_data_sets_takes_a_weight(mixed, tmp_path):
    file = write_lines(tmp_path / "text.jsonl", [{"text": "the sky"}] * 10)
    block = {"_component_": "torchtune.datasets.text_completion_dataset", "source": "json"}
    data = mixed([1, 1], second=block | {"data_files": str(file)})
    assert [entry["rows_per_epoch"] for entry in data.summary["mix"]] == [50, 50]


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, None], r"dataset\[1\] has no weight"),
        ([-1, 1], "0 or more"),
        ([0, 0], "Every dataset's weight is 0"),
    ],
)
def test_bad_weights_are_refused(mixed, weights, message):
    with pytest.raises(UserError, match=message):
        mixed(weights)


def test_a_weight_that_no_row_can_fill_is_refused(mixed, tmp_path):
    with pytest.raises(UserError, match=r"dataset\[1\].* no row to train on"):
        mixed([1, 1], second={"source": str(write_lines(tmp_path / "prompts.jsonl", [chat("a")]))})
