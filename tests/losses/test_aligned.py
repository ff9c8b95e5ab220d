"""The loss across tokenizers, on given logits."""

import itertools
import math
import random
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import pytest
import sentencepiece
import torch
import torch.nn.functional as F
import transformers
from support import byte_oracle
from support import other_tokenizers as toys
from tokenizers import normalizers

from tt_ext.data.chat.tokenizer import HFTokenizer
from tt_ext.data.samples import document
from tt_ext.errors import UserError
from tt_ext.losses import closed_form, reference
from tt_ext.losses.fused import FusedObjective
from tt_ext.losses.objective import AlignedStates, HiddenStates, LossWeights
from tt_ext.losses.reference import Divergence
from tt_ext.teacher.alignment.terms import batch_alignment, document_terms, find_matches
from tt_ext.teacher.alignment.vocabularies import (
    STOP_SYMBOL,
    SpecialSymbols,
    VocabularyPair,
    shown,
    to_symbols,
)

NAMES = ("forward_kl", "reverse_kl", "jsd", "tvd")
WEIGHTS = LossWeights(0.3, 0.7)
PADDING = 5


@dataclass
class Side:
    ours: HFTokenizer
    tokens: dict  # the oracle's own reading of the vocabulary

    @property
    def vocab_size(self):
        return len(self.tokens) + PADDING

    def answer(self, text):
        return [*self.ours.hf.encode(text, add_special_tokens=False), self.ours.eos_id]


@pytest.fixture(scope="module")
def side(tmp_path_factory):
    def load(tokenizer):
        tokenizer.save_pretrained(folder := tmp_path_factory.mktemp("tokenizer"))
        return Side(HFTokenizer(str(folder), None), byte_oracle.tokens_of(tokenizer))

    return load


@pytest.fixture(scope="module")
def sides(side):
    return {
        "large": side(toys.byte_level(420, seed=0, added=["<think>", "   "])),
        "small": side(toys.byte_level(290, seed=1, single_digits=True, missing="ÀÁõö")),
        "sentencepiece": side(toys.sentencepiece(380, seed=2)),
        "nfkc": side(toys.byte_level(330, seed=3, normalizer=normalizers.NFKC())),
    }


def pair_of(student, teacher):
    return VocabularyPair.of(student.ours, teacher.ours, (student.vocab_size, teacher.vocab_size))


def chat_of(student_answers, teacher_answers):
    """Each answer follows a prompt, which is longer for the teacher."""

    def rendered(answers, prompt):
        tokens = [token for answer in answers for token in (*prompt, *answer)]
        return document(
            tokens, [n >= len(prompt) for answer in answers for n in range(len(prompt) + len(answer))]
        )

    return rendered(student_answers, [0])._replace(teacher_view=rendered(teacher_answers, [0, 0, 0]))


def aligned_loss(pair, documents, student_logits, teacher_logits, objective, weights=WEIGHTS):
    """The terms and the gradient. The logits stand for hidden states, under a head that copies them."""
    student_logits = student_logits.clone().requires_grad_()
    alignment = batch_alignment(pair.tables, [document_terms(pair, doc) for doc in documents])
    teacher = AlignedStates(HiddenStates(teacher_logits, torch.clone), torch.empty(0), alignment)
    targets = torch.tensor(
        [token for doc in documents for token in doc.tokens[doc.supervised]], dtype=torch.long
    )
    output = objective(HiddenStates(student_logits, torch.clone), teacher, targets, weights)
    output.loss.backward()
    return output.terms, student_logits.grad


def random_logits(answers, vocab_size, dtype=torch.float64):
    return 2 * torch.randn(sum(map(len, answers)), vocab_size, dtype=dtype)


PAIRS = [("large", "small"), ("small", "large"), ("sentencepiece", "large"), ("small", "sentencepiece")]


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "case"), list(enumerate(itertools.product(toys.PIECES, PAIRS))), ids=str)
def test_loss_and_gradient_equal_the_float64_reference(sides, seed, case):
    """Two packed documents, one with two turns. Over the cases, each divergence meets each pair."""
    rng, (kind, names) = random.Random(seed), case
    student, teacher = (sides[name] for name in names)
    name, temperature = NAMES[(seed + seed // 4) % 4], rng.choice([1.0, 0.7, 2.0])
    texts = [toys.random_text(rng, kind, 3), toys.random_text(rng, kind, 2), toys.random_text(rng, None, 2)]
    of_student, of_teacher = ([one.answer(text) for text in texts] for one in (student, teacher))
    logits = random_logits(of_student, student.vocab_size).requires_grad_()
    teacher_logits = random_logits(of_teacher, teacher.vocab_size)

    kd_loss = 0
    by_answer = logits.split(list(map(len, of_student))), teacher_logits.split(list(map(len, of_teacher)))
    for number, text in enumerate(texts):
        models = [
            byte_oracle.Model(one.tokens, answers[number], rows[number], temperature)
            for one, answers, rows in zip(
                (student, teacher), (of_student, of_teacher), by_answer, strict=True
            )
        ]
        symbols = [*text.encode(), "stop"]
        assert all(model.text in (symbols, [32, *symbols]) for model in models)  # 32 is the dummy space.
        match = (*(len(model.text) - len(symbols) for model in models), len(symbols))
        kd_loss += temperature**2 * byte_oracle.answer_loss(*models, [match], name, beta=0.3)
    class_loss = F.cross_entropy(logits, torch.tensor(sum(of_student, [])), reduction="sum")  # noqa: RUF017
    (expected,) = torch.autograd.grad(WEIGHTS.class_loss * class_loss + WEIGHTS.kd_loss * kd_loss, logits)

    documents = [chat_of(of_student[:2], of_teacher[:2]), chat_of(of_student[2:], of_teacher[2:])]
    divergence, pair = Divergence(name, temperature, beta=0.3), pair_of(student, teacher)
    for objective in (
        FusedObjective(divergence, chunk_size=rng.choice([1, 3, 16]), chunk_loss=closed_form.by_blocks),
        FusedObjective(divergence, 64, reference.loss_and_gradient, 4, reference.cross_entropy_and_gradient),
    ):
        terms, gradient = aligned_loss(pair, documents, logits.detach(), teacher_logits, objective)
        assert terms["kd_loss"].item() == pytest.approx(kd_loss.item(), rel=1e-9)
        assert terms["class_loss"].item() == pytest.approx(class_loss.item(), rel=1e-9)
        torch.testing.assert_close(gradient, expected, atol=1e-9, rtol=0)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("family", ["large", "sentencepiece"])
def test_the_same_tokens_under_other_ids_give_the_ordinary_loss(side, sides, family, name):
    """SentencePiece has two tokens for one byte, such as `a` and `<0x61>`. They must stay distinct, as must padding."""
    student = sides[family]
    # tokenizers numbers the added tokens that follow the vocabulary by itself.
    movable = student.ours.hf.vocab_size
    new_ids = [*np.random.permutation(movable).tolist(), *range(movable, student.vocab_size)]
    teacher = side(toys.with_other_ids(student.ours.hf, new_ids))
    text = toys.random_text(random.Random(0), length=20)
    assert student.answer(text) != teacher.answer(text) == [new_ids[n] for n in student.answer(text)]
    logits, teacher_logits = 2 * torch.randn(2, len(student.answer(text)), student.vocab_size)
    objective, doc = (
        FusedObjective(Divergence(name, 1.5), 16),
        chat_of([student.answer(text)], [teacher.answer(text)]),
    )

    terms, gradient = aligned_loss(pair_of(student, teacher), [doc], logits, teacher_logits, objective)

    heads = (HiddenStates(x, torch.clone) for x in (logits.requires_grad_(), teacher_logits[:, new_ids]))
    ordinary = objective(*heads, torch.tensor(student.answer(text)), WEIGHTS)
    ordinary.loss.backward()
    torch.testing.assert_close(terms, ordinary.terms, rtol=1e-6, atol=0)
    torch.testing.assert_close(gradient, logits.grad, atol=1e-5, rtol=0)


class Greedy:
    """A longest-match tokenizer, and the model that gives it exactly a distribution over texts."""

    def __init__(self, tokens):
        self.tokens = [*tokens, STOP_SYMBOL]

    def encode(self, text):
        ids, text = [], text + STOP_SYMBOL
        while text:
            token = max((token for token in self.tokens if text.startswith(token)), key=len)
            ids.append(self.tokens.index(token))
            text = text[len(token) :]
        return ids

    def logits(self, distribution, texts):
        masses = defaultdict(lambda: torch.zeros(len(self.tokens), dtype=torch.float64))
        for text, probability in distribution.items():
            for position, token in enumerate(ids := self.encode(text)):
                masses[tuple(ids[:position])][token] += probability
        prefixes = [tuple(ids[:n]) for ids in map(self.encode, texts) for n in range(len(ids))]
        return torch.stack([masses[prefix] for prefix in prefixes]).log()


def greedy_loss(student, teacher, of_student, of_teacher, texts, name="forward_kl"):
    spelled = [dict(enumerate(one.tokens)) for one in (student, teacher)]
    pair = VocabularyPair(*spelled, tuple(map(len, spelled)), SpecialSymbols())
    documents = [chat_of([student.encode(text)], [teacher.encode(text)]) for text in texts]
    logits = student.logits(of_student, texts), teacher.logits(of_teacher, texts)
    terms, gradient = aligned_loss(
        pair, documents, *logits, FusedObjective(Divergence(name)), LossWeights(0, 1)
    )
    return terms["kd_loss"].item(), gradient


@pytest.mark.parametrize("seed", range(8))
def test_a_student_with_the_teachers_distribution_over_texts_has_no_loss(seed):
    """It holds only if the probabilities of merged spans follow the chain rule (trl#4765)."""
    rng = random.Random(seed)

    def grown():
        tokens = ["a", "b", "c"]
        while len(tokens) < 10:
            tokens = list(dict.fromkeys([*tokens, rng.choice(tokens) + rng.choice("abc")]))
        return Greedy(tokens)

    texts = ["".join(letters) for size in range(6) for letters in itertools.product("abc", repeat=size)]
    one, other = ({text: rng.random() for text in texts} for _ in range(2))
    student, teacher, seen = grown(), grown(), rng.sample(texts, 10)

    loss, gradient = greedy_loss(student, teacher, one, one, seen, NAMES[seed % 3])
    assert abs(loss) < 1e-12 and gradient.abs().max() < 1e-12
    assert greedy_loss(student, teacher, other, one, seen, NAMES[seed % 3])[0] > 1e-2


@pytest.mark.parametrize("text", ["20", "201"])
@pytest.mark.parametrize("has_long_tokens", ["student", "teacher"])
def test_the_student_learns_whether_a_number_goes_on(text, has_long_tokens):
    """One model chooses between the tokens `20` and `201`, and the other between stopping and `1`."""
    long, short = Greedy(["0", "1", "2", "20", "201"]), Greedy(["0", "1", "2"])
    student, teacher = (long, short) if has_long_tokens == "student" else (short, long)

    loss, gradient = greedy_loss(student, teacher, {"20": 0.9, "201": 0.1}, {"20": 0.2, "201": 0.8}, [text])

    assert loss == pytest.approx(0.2 * math.log(0.2 / 0.9) + 0.8 * math.log(0.8 / 0.1))
    position, token = (0, "201") if student is long else (2, "1")
    assert gradient[position, student.tokens.index(token)].item() == pytest.approx(0.1 - 0.8)


def test_a_model_trained_by_sentencepiece_itself_is_spelled_as_it_decodes(sides, tmp_path):
    rng = random.Random(0)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(toys.random_text(rng).replace("🎉", "") for _ in range(300)),
        model_prefix=str(tmp_path / "tokenizer"),
        vocab_size=380,
        model_type="bpe",
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    processor = sentencepiece.SentencePieceProcessor(model_file=str(tmp_path / "tokenizer.model"))
    pair = VocabularyPair.of(HFTokenizer(str(tmp_path), None), sides["large"].ours, (384, 430))
    for _ in range(50):
        text = toys.random_text(rng)
        assert "".join(pair.student.spell(processor.encode(text))) == to_symbols(" " + text)


def test_wordpiece_is_refused(sides, tmp_path):
    names = ["[UNK]", "[SEP]", "[PAD]", "[CLS]", "[MASK]", "a", "##a"]
    transformers.BertTokenizer(vocab={name: number for number, name in enumerate(names)}).save_pretrained(
        tmp_path
    )
    with pytest.raises(UserError, match="neither byte-level BPE nor SentencePiece"):
        VocabularyPair.of(sides["large"].ours, HFTokenizer(str(tmp_path), None), (430, 7))


def test_text_that_a_normalizer_changes_is_counted_and_the_rest_aligns(sides):
    student, teacher = sides["small"], sides["nfkc"]
    before, changed, after = "the 48 apples ", "\ufb01\uff21", " under there."
    text = before + changed + after
    terms = document_terms(pair_of(student, teacher), chat_of([student.answer(text)], [teacher.answer(text)]))
    unaligned = np.array(student.answer(text))[~terms.is_student_aligned]
    assert student.ours.decode(unaligned.tolist()) == changed


def test_other_text_is_never_paired_by_position(sides):
    """Nor with another answer of the chat, as it is when the answers are flattened into one (AReaL#1452)."""
    student, teacher, texts = sides["large"], sides["small"], ["the 48 apples there", "def f(x): return x"]
    of_student, of_teacher = [student.answer(t) for t in texts], [teacher.answer(t) for t in reversed(texts)]
    pair, doc = pair_of(student, teacher), chat_of(of_student, of_teacher)
    logits = random_logits(of_student, student.vocab_size), random_logits(of_teacher, teacher.vocab_size)

    terms, gradient = aligned_loss(pair, [doc], *logits, FusedObjective(Divergence()), LossWeights(0, 1))

    assert document_terms(pair, doc).num_aligned == 0
    assert terms["kd_loss"] == 0 and terms["class_loss"] > 0 and not gradient.any()


def test_a_long_stretch_that_only_the_teacher_has_gets_no_logits(sides):
    student, teacher = sides["large"], sides["small"]
    first, last, reasoning = "the 48 apples there", " under the café.", " 7" * 300
    of_student, of_teacher = student.answer(first + last), teacher.answer(first + reasoning + last)
    pair = pair_of(student, teacher)
    terms = document_terms(pair, chat_of([of_student], [of_teacher]))
    alignment = batch_alignment(pair.tables, [terms])
    assert terms.num_aligned == len(of_student)
    assert len(alignment.terms.teacher_positions) <= len(teacher.answer(first + last)) + 2


def test_each_head_gets_about_a_chunk_at_a_time(sides):
    """The teacher has several tokens for each of the student's, so its count is what ends a chunk."""
    student, teacher, sizes = sides["large"], sides["small"], []
    answers = [student.answer("2019" * 40)], [teacher.answer("2019" * 40)]
    pair = pair_of(student, teacher)
    alignment = batch_alignment(pair.tables, [document_terms(pair, chat_of(*answers))])

    def states(answer, one):
        return HiddenStates(
            random_logits(answer, one.vocab_size), lambda x: sizes.append(len(x)) or x.clone()
        )

    aligned = AlignedStates(states(answers[1], teacher), torch.empty(0), alignment)
    FusedObjective(Divergence(), 16)(
        states(answers[0], student), aligned, torch.tensor(answers[0][0]), WEIGHTS
    )
    assert len(answers[1][0]) > 2 * len(answers[0][0]) > 32 and 8 < max(sizes) <= 17


@pytest.mark.parametrize(
    ("student", "teacher", "expected"),
    [
        ("Paris$", "Paris$", [(0, 0, 6)]),
        (" 4$", "4$", [(1, 0, 2)]),
        (" 4 $", "4$", [(1, 0, 1), (3, 1, 1)]),
        (" 4$", "\n4$", [(1, 1, 2)]),
        (" the cat$", " the the cat$", [(0, 4, 9)]),  # The student's first token has no label.
        ("one two", "one two three$", [(0, 0, 7)]),
        ("yes$", "no$", []),
        ("It is Paris\n$", "<t>It is Paris, surely</t>It is Paris$", [(0, 26, 11), (12, 37, 1)]),
        ("two plus two</t>\n4$", "two plus two[/T]4$", [(0, 0, 12), (17, 16, 2)]),
        ("<a>get_weather(Paris)</a>$", "[CALL]get_weather(Paris)$", [(3, 6, 18), (25, 24, 1)]),
    ],
)
def test_matches(student, teacher, expected):
    assert find_matches(*(text.replace("$", STOP_SYMBOL) for text in (student, teacher))) == expected


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_logits_with_a_loss_scale(sides, dtype):
    student, teacher = sides["large"], sides["sentencepiece"]
    text = toys.random_text(random.Random(0))
    answers = [student.answer(text)], [teacher.answer(text)]
    logits = [
        (5 * random_logits(a, one.vocab_size)).to(dtype)
        for a, one in zip(answers, (student, teacher), strict=True)
    ]
    arguments = pair_of(student, teacher), [chat_of(*answers)]
    objective, scaled = FusedObjective(Divergence(temperature=0.2), 16), LossWeights(64.0, 64.0)

    terms, gradient = aligned_loss(*arguments, *logits, objective, scaled)

    exact_terms, exact = aligned_loss(*arguments, *(x.double() for x in logits), objective, scaled)
    torch.testing.assert_close(terms, exact_terms, rtol=1e-5, atol=0)
    torch.testing.assert_close(gradient.double(), exact, rtol=2 * torch.finfo(dtype).eps, atol=1e-2)


@pytest.mark.parametrize("poisoned", [0, 1])
def test_a_nan_in_either_model_reaches_the_loss(sides, poisoned):
    student, teacher = sides["large"], sides["small"]
    answers = [student.answer("the 2019")], [teacher.answer("the 2019")]
    logits = [random_logits(answers[0], student.vocab_size), random_logits(answers[1], teacher.vocab_size)]
    logits[poisoned][-2, 10] = torch.nan
    terms, _ = aligned_loss(
        pair_of(student, teacher), [chat_of(*answers)], *logits, FusedObjective(Divergence())
    )
    assert terms["kd_loss"].isnan()


def test_a_rank_with_no_document_has_a_gradient(sides):
    student, teacher = sides["large"], sides["small"]
    logits = torch.zeros(0, student.vocab_size), torch.zeros(0)
    terms, gradient = aligned_loss(pair_of(student, teacher), [], *logits, FusedObjective(Divergence()))
    assert terms["kd_loss"] == 0 and gradient.shape == logits[0].shape


def test_tokens_are_shown_escaped():
    symbols = [to_symbols("\x1b[2J\n"), to_symbols("é😀")[:4], to_symbols("\\udcff"), STOP_SYMBOL]
    expected = [r"'\x1b[2J\n'", r"'é\xf0\x9f'", r"'\\udcff'", "<stop>"]
    assert [shown(token, SpecialSymbols()) for token in symbols] == expected
