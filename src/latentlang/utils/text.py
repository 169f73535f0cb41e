"""Unicode normalization and word boundaries for text in any script.

Saved vocabularies and training fingerprints depend on these definitions, so a change to one is a change of format.
"""

import re
import unicodedata

import regex

# Each of these three is the content of a character class, in the syntax of both `regex` and `tokenizers`.
# Combining marks and joiners stay with their letter, as Hindi and Arabic require.
WORD_CHARACTERS = "\\p{L}\\p{M}\\p{N}\u200c\u200d"
# Scripts that are written without spaces, and that every splitter segments by character.
CHARACTER_SEGMENTED_SCRIPTS = r"\p{Hiragana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
# All scripts that are written without spaces.
UNSPACED_SCRIPTS = rf"\p{{Han}}\p{{Katakana}}{CHARACTER_SEGMENTED_SCRIPTS}"

_WORD_PATTERN = regex.compile(rf"(?V1)[[{UNSPACED_SCRIPTS}]&&\p{{L}}]|[[\p{{L}}\p{{M}}\p{{N}}]--[{UNSPACED_SCRIPTS}]]+")
_ASCII_WORD_PATTERN = re.compile(r"[a-z0-9]+")  # equivalent on normalized ASCII text, and three times as fast


def normalize_text(text: str) -> str:
    """Apply NFKC normalization and case folding.

    Args:
        text: Any text.

    Returns:
        The normalized text.
    """
    return unicodedata.normalize("NFKC", text).casefold()


def find_words(normalized_text: str) -> list[str]:
    """Find the runs of letters and digits. In `UNSPACED_SCRIPTS`, each letter is a word.

    Args:
        normalized_text: The output of `normalize_text`.

    Returns:
        The words in order, without punctuation.
    """
    pattern = _ASCII_WORD_PATTERN if normalized_text.isascii() else _WORD_PATTERN
    return pattern.findall(normalized_text)
