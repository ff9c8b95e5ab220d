from concurrent.futures import ThreadPoolExecutor

import pytest

from tt_ext.answers import math_worker
from tt_ext.answers.matching import AnswerPattern, default_pattern

pytestmark = pytest.mark.slow  # math-verify takes seconds to start.

MATH = AnswerPattern("math")


@pytest.mark.parametrize(
    ("text", "right", "wrong"),
    [
        (r"So it is $\boxed{\frac{1}{2}}$.", "0.5", "1"),
        (r"<think>\boxed{3}</think> First \boxed{4}. No: \boxed{\dfrac{\sqrt{2}}{2}}", r"1/\sqrt{2}", "4"),
        (r"\boxed{\sqrt{12}}", r"2\sqrt{3}", "2"),
        (r"\boxed{(x+1)^2}", "$x^2 + 2x + 1$", "x^2+1"),
        (r"\boxed{\{1, 2\}}", r"\{2,1\}", "2"),
        (r"$\boxed{1}$ or $\boxed{2}$", "2, 1", "2"),
        (r"\boxed{\left( 3, \frac{\pi}{2} \right)}", r"(3, \pi/2)", r"(\pi/2, 3)"),
        (r"\boxed{x = 5}", "5", "6"),
        (r"\boxed{90^\circ}", "90", "9"),
        (r"\boxed{18 \text{ dollars}}", "She makes $2 * 9 = $18, not $20.\n#### 18", "20"),
        (r"\boxed{\text{(B)}}", "B", "C"),
        (r"\boxed{\text{Evelyn}}", "Evelyn", "Angela"),
        (r"\boxed{listen}", r"\text{listen}", "silent"),
        (r"\boxed{0.0000001}", "1e-7", "2e-7"),
        ("Of 3 boxes with 400 each, the answer is 1,200.", "1200", "400"),
        (r"We get $\frac{\pi}{4}$ in the end.", r"0.25\pi", "4"),
        (r"Answer: $\sqrt{4}$", "2", "4"),
    ],
)
def test_equal_expressions_match_and_others_do_not(text, right, wrong):
    assert MATH.matches(text, right)
    assert not MATH.matches(text, wrong)


@pytest.mark.parametrize(
    "text", [None, "", "I do not know.", r"So \boxed{\frac{1}{2", r"\boxed{}", r"<think>\boxed{1}"]
)
def test_texts_with_no_answer(text):
    assert MATH.extract(text) is None


@pytest.mark.parametrize("pattern", [r"\\boxed\{(.*?)\}", r"\\boxed\{([^}]*)", r"\\boxed\{.*?\}"])
def test_a_match_that_cuts_braces_is_widened(pattern):
    matches = AnswerPattern(pattern).matches
    assert matches(r"\boxed{\frac{1}{\sqrt{2}}} {x}", r"\boxed{\frac{\sqrt{2}}{2}}")
    assert not matches(r"\boxed{\frac{1}{2}}", r"\boxed{\frac{1}{3}}")
    assert not matches(r"\boxed{\{1\} \cup \{2\}}", r"\boxed{\{1\} \cup \{3\}}")


def test_an_endless_answer_is_a_mismatch_on_any_thread(monkeypatch):
    with ThreadPoolExecutor(2) as pool:
        with monkeypatch.context() as patch:
            patch.setattr(math_worker, "_CPU_SECONDS", 0.5)
            assert not pool.submit(MATH.matches, r"\boxed{9^{9^{9^9}}}", "1").result()
        results = pool.map(MATH.matches, [rf"\boxed{{2^{{{n}}}}}" for n in range(6)], ["8"] * 6)
        assert list(results) == [n == 3 for n in range(6)]


def test_boxes_in_most_texts_choose_the_math_pattern():
    assert default_pattern([r"\boxed{1}", r"So \boxed{2}.", "3", None, None]).pattern == "math"
    assert default_pattern([r"\boxed{1}", "Paris"]) is None
    assert default_pattern([None]) is None
