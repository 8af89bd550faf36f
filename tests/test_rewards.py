"""The shipped reward functions, on replies as models write them."""

import time

import pytest

from liger_lightning.rewards import final_answer, think_format


@pytest.mark.parametrize(
    ("reply", "answer", "reward"),
    [
        ("3 + 4 = 7.", 7, 1),
        ("7, or rather 8", "7", 0),
        ("It is 17", "7", 0),
        ("It is -7", "7", 0),
        ("10-7", "7", 1),
        ("It is \u22127", -7.0, 1),
        ("She pays $1,200.50.", "1200.5", 1),
        ("1,2,3", "3", 1),
        ("So \\boxed{\\frac{1}{2}}, after 3 steps", 0.5, 1),
        ("0.00001", 1e-5, 1),
        ("<answer>12</answer> in 3 steps", "Add 5 and 7.\n#### 12", 1),
        ("<think>It is 7</think>I give up", "7", 0),
        ("1/0", "7", 0),
        ("9" * 5000, "7", 0),
        ("9007199254740993", 9007199254740992, 0),
        ("The answer is \\boxed{x^{2} + 1}.", "$x^{2}+1$", 1),
        (" paris.", "Paris", 1),
        ("Not Paris", "Paris", 0),
        *((f"\\boxed{{{x}}}", 3, 0) for x in ("2\\sqrt{3}", "10^{3}", "1 or 2 or 3", "3\\pi", "- 3", "1e3")),
        *((f"\\boxed{{{x}}}", 2, 0) for x in ("x^2", "\\frac{\\pi}{2}", "(1,2)", "\\frac{-1}{2}")),
        *((x, 5, 0) for x in ("<think>so 5", "\\boxed{5", "<answer>5", "<answer>4, 5</answer>", "#### 4, 5")),
        *((x, 5, 1) for x in ("#### Step 1\nIt is 5", "#### **5**", "<answer>\\(5\\)</answer>")),
        ("\\boxed{2**3}", 23, 0),
        ("\\boxed{2\\frac{1}{2}}", "21/2", 0),
        ("\\boxed{-2\\frac{1}{2}}", -2.5, 1),
        ("\\boxed{\\frac{-1}{2}}", "-1/2", 1),
        ("\\boxed{- 5}", -5, 1),
        ("\\boxed{\\$1,\\!200}", 1200, 1),
        ("\\boxed{\\text{B}}", "B", 1),
        *(("It is 14", x, 1) for x in ("1.4E+01", "\uff11\uff14", "+14")),
        ("\\boxed{1e5}", "1e5", 1),
        ("", 0, 0),
        ("7", None, None),
        ("7", " ", None),
        ("7", float("nan"), None),
    ],
    ids=lambda value: str(value)[:20],
)
def test_final_answer(reply, answer, reward):
    assert final_answer([reply], answer=[answer], prompts=["Why?"]) == [reward]
    assert final_answer([[{"role": "assistant", "content": reply}]], answer=[None], solution=[answer]) == [
        reward
    ]


@pytest.mark.parametrize(
    ("reply", "reward"),
    [
        ("<think>\nAdd them.\n</think>\n7", 1),
        ("Add them.</think>7", 1),
        ("7", 0),
        ("<think>Add them.", 0),
        ("<think> </think>7", 0),
        ("<think>Add them.</think>", 0),
        ("Well <think>a</think>7", 0),
        ("<think>a</think><think>b</think>7", 0),
    ],
)
def test_think_format(reply, reward):
    assert think_format([reply, [{"role": "assistant", "content": reply}]], answer=[1, 2]) == [reward] * 2


def test_a_reply_that_repeats_itself_takes_no_long_time():
    replies = [
        piece * 20_000 for piece in ("<think>", "</think>", "\\boxed{", "1,111", " ", "1", "-$", "\\text{")
    ]
    start = time.process_time()
    assert not any(final_answer(replies, answer=[7] * len(replies)) + think_format(replies))
    assert time.process_time() - start < 2


def test_the_answers_column_may_be_in_capitals():
    assert final_answer(["7", "8"], Answer=[7, 7], Solution=[8, 8]) == [1, 0]
