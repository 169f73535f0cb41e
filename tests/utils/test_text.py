import pytest

from latentlang.utils.text import find_words, normalize_text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("It's 2 AM", ["it", "s", "2", "am"]),
        ("Straße, ＡBC", ["strasse", "abc"]),
        ("Café 北京。", ["café", "北", "京"]),
        ("दाँत चेहरा।", ["दाँत", "चेहरा"]),
    ],
)
def test_words_are_normalized_and_unspaced_scripts_are_split_by_letter(text, expected):
    assert find_words(normalize_text(text)) == expected
