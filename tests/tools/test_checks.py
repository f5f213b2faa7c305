from types import SimpleNamespace

import pytest

from runcap import UsageError, complete_text


def verdict(text, min_chars=0):
    return complete_text(min_chars)(SimpleNamespace(text=text))


@pytest.mark.parametrize(
    "text",
    [
        "It is done.",
        "Is it done?\n\n",
        "It is done…",
        'She said "it is done."',
        "(It is done!)",
        "**It is _done._**",
        "Er sagte: „Fertig.“",
        "Il a dit : « C’est fini. »",
        "It is done! 👍🏽 ❤️",
        "「終わりました。」",
        "完成了吗？",
        "काम पूरा हुआ।",
        "هل انتهى؟\u200f",
        "کام ہو گیا۔",
        "Ավարտված է։",
        "ተጠናቋል።",
        "ပြီးပါပြီ။",
        "រួចរាល់។",
        "ཚར་སོང་།",
        "Τελείωσε;",
        "งานเสร็จแล้ว",
        "ສຳເລັດແລ້ວ",
    ],
)
def test_a_finished_sentence_passes_in_any_script(text):
    assert verdict(text) is True


@pytest.mark.parametrize(
    "text",
    [
        "",
        "**",
        "It is done. The next",
        "It is done,",
        "It is done;",
        "These are:",
        "It is (nearly)",
        "It is **bold**",
        "It is done. (",
        "Listo. ¿",
        "終わりましたが、",
        "काम पूरा",
        "เสร็จแล้ว and the",
    ],
)
def test_a_cut_sentence_fails_and_says_why(text):
    assert "does not end as a sentence" in verdict(text)


def test_the_default_minimum_is_200_characters_without_padding():
    check = complete_text()
    assert check(SimpleNamespace(text="a" * 199 + ".")) is True
    assert "199 characters; it needs at least 200" in check(SimpleNamespace(text="a" * 198 + ".  \n"))


def test_a_script_without_full_stops_still_needs_its_length():
    assert "at least 50" in verdict("งานเสร็จแล้ว", 50)


@pytest.mark.parametrize("bad", [-1, 1.5, "200", True, None, SimpleNamespace(text="Forgot to call it.")])
def test_a_bad_minimum_is_refused(bad):
    with pytest.raises(UsageError, match=r"complete_text\(min_chars=200\)"):
        complete_text(bad)
