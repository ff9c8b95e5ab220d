import pytest

from tt_ext.answers.matching import AnswerPattern

NUMBER_PATTERNS = [r"\d+", r"-?\d+", r"-?\d+(?:[.,]\d+)*", r"-?[\d,.]*\d"]
HUGE = "9" * 5000  # past the limit of Python's int()
EQUAL = [
    ("27.0", "27"),
    ("9,500", "9500"),
    ("1,234,567.50", "1234567.5"),
    ("12,34,567", "1234567"),
    ("1.234,50", "1234.5"),
    ("9\u202f500", "9'500"),
    ("9{,}500", r"9,\!500"),
    ("+5", "5"),
    ("\u22125", "-5.0"),
    ("-0", "0"),
    (".5", "0.50"),
    ("025", "25"),  # as AIME writes its answers
    ("$9,500.00", "9500"),
    ("-$5", "-5"),
    ("50%", "50"),
    ("50%", "0.5"),
    ("1e-07", "0.0000001"),
    (r"1.5 \times 10^{3}", "1500"),
    ("10\u00b3", "1000"),
    ("3/4", "0.75"),
    (r"-\frac{1}{2}", "-2/4"),
    ("1 1/2", "1\u00bd"),
    (HUGE + ".0", HUGE),
    ("1e999999999", "10e999999998"),
]
DIFFERENT = [
    ("27.0", "0"),
    ("27.5", "27"),
    ("-5", "5"),
    ("9,500", "500"),
    ("9,500", "9.5"),
    ("1,2", "12"),
    ("1,2", "1.2"),
    ("1,2", "3,2"),
    ("0,500", "500"),
    ("1,2345", "12345"),
    ("1.2.3", "1.2.30"),
    ("10.0.0.1", "10.0.1.1"),
    ("1/3", "0.3333333333333333"),
    ("1/0", "2/0"),
    ("1/2/2020", "2/4/2020"),
    ("2\u00b2", "22"),
    ("50%", "5000"),
    ("50%", "0.5%"),
    ("9007199254740993", "9007199254740992"),  # one float
    (HUGE + "1", HUGE + "2"),
    ("1e400", "1e401"),
]


@pytest.mark.parametrize(("pairs", "is_equal"), [(EQUAL, True), (DIFFERENT, False)])
@pytest.mark.parametrize(
    ("patterns", "answer", "reference"),
    [
        (NUMBER_PATTERNS, "{}", "{}"),
        (NUMBER_PATTERNS, "Of 7 boxes, that makes {}.", "{}"),
        (NUMBER_PATTERNS, "So **{}**, in all", "3 + 4 = 7\n#### {}"),
        ([r"#### (.+)"], "#### {}", "3 + 4 = 7\n#### {}"),
        ([r"\\boxed\{(.*)\}|^(-?\d+)$"], "$\\boxed{{{}}}$", "{}"),
    ],
)
def test_numbers_compare_as_numbers(pairs, is_equal, patterns, answer, reference):
    wrong = [
        (pattern, given[:20], expected[:20])
        for pattern in patterns
        for pair in pairs
        for given, expected in (pair, pair[::-1])
        if AnswerPattern(pattern).matches(answer.format(given), reference.format(expected)) != is_equal
    ]
    assert not wrong


@pytest.mark.parametrize(
    ("given", "expected"),
    [("$5", "\u20ac5"), ("A-007", "A-7"), ("v1.10", "v1.1"), ("1_0", "10"), ("inf", "Inf")],
)
def test_other_text_compares_as_text(given, expected):
    pattern = AnswerPattern(r"\S+")
    assert pattern.matches(given, given)
    assert not pattern.matches(given, expected)


@pytest.mark.parametrize(
    ("pattern", "text", "expected"),
    [
        (r"-?\d+", "3 less 5 is -2.", "-2"),
        (r"\d+", "Pages 10-15", "15"),
        (r"(\d+)/10", "I give it 7/10.", "7"),
        (r"\d", "It ends in 12", "2"),
        (r"#### (.*)|boxed\{(.*?)\}", "#### 1\nboxed{ 2 }", "2"),
        (r"\d*", "12 cats", "12"),
        (r"\d+", "<think>12</think>None.", None),
        (r"\d+", "12\n</think>\n\nNone.", None),
        (r"\d+", "<think>Is it 12", None),
        (r"\d+", "A <think> tag has 7 characters.", "7"),
        (r"\d+", "It has 8, since it is `</think>`.", "8"),
        (r"\d+", "There are 2: <think> and </think>.", "2"),
        (r"\d+", "<think>Is it 12?</think>There are 2: <think> and </think>.", "2"),
    ],
)
def test_the_last_match_after_any_reasoning_is_the_answer(pattern, text, expected):
    assert AnswerPattern(pattern).extract(text) == expected
