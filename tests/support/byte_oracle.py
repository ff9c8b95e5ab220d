"""The loss across tokenizers as docs/cross_tokenizer.md defines it: in float64, with dictionaries of bytes.

It imports nothing from tt_ext. A token is a tuple of bytes, or of one name for a special token.
"""

import re
from collections import defaultdict

import torch

STOP, REST, FLOOR = ("stop",), "rest", 1e-6

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF_LETTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + number): byte for number, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


def tokens_of(tokenizer):
    """By id, for a transformers tokenizer."""
    tokens, added = {}, tokenizer.added_tokens_decoder
    is_sentencepiece = "<0x00>" in tokenizer.get_vocab()
    for name, number in tokenizer.get_vocab().items():
        if number == tokenizer.eos_token_id:
            tokens[number] = STOP
        elif number in added:
            tokens[number] = (name,) if added[number].special else tuple(name.encode())
        elif not is_sentencepiece:
            tokens[number] = tuple(_BYTE_OF_LETTER[letter] for letter in name)
        elif re.fullmatch("<0x..>", name):
            tokens[number] = (int(name[3:5], 16),)
        else:
            tokens[number] = tuple(name.replace("▁", " ").encode())
    return tokens


def divergence(student, teacher, name, beta):
    s, t = student / student.sum(), teacher / teacher.sum()

    def kl(p, q):
        return (p * (p / q).log()).sum()

    mixture = beta * t + (1 - beta) * s
    return {
        "forward_kl": kl(t, s),
        "reverse_kl": kl(s, t),
        "jsd": beta * kl(t, mixture) + (1 - beta) * kl(s, mixture),
        "tvd": (s - t).abs().sum() / 2,
    }[name]


class Model:
    """One model on one answer. `logits` has a row for each of `ids`."""

    def __init__(self, tokens, ids, logits, temperature):
        self.tokens, self.answer = list(tokens.values()), [tokens[number] for number in ids]
        self.probs = (logits.double()[:, list(tokens)] / temperature).softmax(-1)
        self.text = [symbol for token in self.answer for symbol in token]
        # For each byte: the token that holds it, and how many of that token's bytes come before it.
        self.places = [
            (index, depth) for index, token in enumerate(self.answer) for depth in range(len(token))
        ]

    def masses(self, position, outcome_of):
        members = defaultdict(list)
        for column, token in enumerate(self.tokens):
            if (outcome := outcome_of(token)) is not None:
                members[outcome].append(column)
        indicator = torch.zeros(len(members), len(self.tokens), dtype=torch.float64)
        for row, columns in enumerate(members.values()):
            indicator[row, columns] = 1
        return dict(zip(members, indicator @ self.probs[position], strict=True))

    def covered(self, offset):
        if offset == 0:
            return ()
        index, depth = self.places[offset - 1]
        return self.answer[index][: depth + 1]

    def is_inside(self, offset):
        return self.places[offset][1] > 0

    def followers(self, offset):
        covered = self.covered(offset)
        return {t[len(covered)] for t in self.tokens if covered and t[: len(covered)] == covered != t}

    def next_bytes(self, offset):
        """The mass on each next byte, and under REST that of ending the token where the model did not."""
        covered = self.covered(offset)

        def after_covered(token):
            return (*token, REST)[len(covered)] if token[: len(covered)] == covered else None

        masses = self.masses(self.places[offset - 1][0], after_covered) if covered else {REST: 1.0}
        if not self.is_inside(offset):
            ending = masses.pop(REST)
            for byte, mass in self.masses(self.places[offset][0], _first_symbol).items():
                masses[byte] = masses.get(byte, 0) + ending * mass
        return masses

    def knows(self, offset, byte):
        covered = self.covered(offset)
        if not self.is_inside(offset) or covered not in self.tokens:
            return True
        return byte == self.text[offset] or (*covered, byte) in self.tokens


def _first_symbol(token):
    return token[0] if token == STOP or isinstance(token[0], int) else "special"


def answer_loss(student, teacher, matches, name="forward_kl", beta=0.5):
    """The sum of the terms. `matches` has the student's start, the teacher's and the length of each common text."""
    shared, total = set(student.tokens) & set(teacher.tokens), 0

    def class_of(token):
        return next((token[:size] for size in range(len(token), 0, -1) if token[:size] in shared), ())

    def compare(of_student, of_teacher, floor):
        student_masses = torch.stack(list(of_student.values()))
        teacher_masses = torch.tensor(
            [float(of_teacher.get(k, floor)) for k in of_student], dtype=torch.float64
        )
        return divergence(student_masses, teacher_masses, name, beta)

    def byte_term(s, t, is_separate, has_rest):
        grouped = [defaultdict(int), defaultdict(int)]
        for sums, masses in zip(grouped, (student.next_bytes(s), teacher.next_bytes(t)), strict=True):
            for byte, mass in masses.items():
                sums[byte if byte != REST and is_separate(byte) else REST] += mass
        floor = FLOOR * sum(grouped[1].values())
        return compare(
            {k: mass for k, mass in grouped[0].items() if has_rest or k != REST}, grouped[1], floor
        )

    for student_start, teacher_start, length in matches:
        assert student.text[student_start:][:length] == teacher.text[teacher_start:][:length]
        done = 0
        for offset in range(length):
            s, t = student_start + offset, teacher_start + offset
            if offset < done:
                continue
            if student.is_inside(s) or teacher.is_inside(t):
                can_end = not student.is_inside(s) or student.covered(s) in student.tokens
                total += byte_term(
                    s, t, lambda b, s=s, t=t: student.knows(s, b) and teacher.knows(t, b), can_end
                )
                continue
            dropped = student.followers(s) ^ teacher.followers(t)
            is_same = student.covered(s) == teacher.covered(t)
            if separate := dropped if is_same else student.followers(s) | teacher.followers(t):
                total += byte_term(s, t, separate.__contains__, True)

            def kept_class(token, dropped=dropped):
                return None if class_of(token) and token[0] in dropped else class_of(token)

            i, j = student.places[s][0], teacher.places[t][0]
            total += compare(student.masses(i, kept_class), teacher.masses(j, kept_class), FLOOR)
            if student.text[s] not in dropped:
                done = offset + min(len(class_of(student.answer[i])), len(class_of(teacher.answer[j])))
    return total
