"""A word-level tokenizer for text in any script, whose vocabulary comes from the training data."""

from collections import Counter
from collections.abc import Iterable

from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from latentlang.utils.text import UNSPACED_SCRIPTS, WORD_CHARACTERS

PAD_TOKEN_ID, BOS_TOKEN_ID, EOS_TOKEN_ID, UNK_TOKEN_ID = range(4)
FULL_STOPS = ".。।"

_SPECIAL_TOKENS = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}  # by id
# A character of an unspaced script with its marks, a run of other letters and digits, or a punctuation mark.
_WORD_PATTERN = rf"[{UNSPACED_SCRIPTS}]\p{{M}}*|[{WORD_CHARACTERS}&&[^{UNSPACED_SCRIPTS}]]+|\S"


def _create_word_level_model(words: Iterable[str]) -> models.WordLevel:
    tokens = [*_SPECIAL_TOKENS.values(), *words]
    return models.WordLevel({token: token_id for token_id, token in enumerate(tokens)}, "<unk>")


def create_word_splitter() -> Tokenizer:
    """Create a tokenizer that ignores case and a final full stop.

    Returns:
        A tokenizer whose vocabulary holds only the special tokens.
    """
    splitter = Tokenizer(_create_word_level_model([]))
    remove_final_full_stop = normalizers.Replace(Regex(rf"[{FULL_STOPS}]\s*\z"), "")
    splitter.normalizer = normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase(), remove_final_full_stop])
    splitter.pre_tokenizer = pre_tokenizers.Split(Regex(_WORD_PATTERN), "removed", invert=True)
    return splitter


def split_words(splitter: Tokenizer, text: str) -> list[str]:
    """Normalize and pre-tokenize a text, without looking its words up in a vocabulary.

    Args:
        splitter: A tokenizer, such as the result of `create_word_splitter`.
        text: The text to split.

    Returns:
        The normalized words and punctuation marks.
    """
    normalized_text = splitter.normalizer.normalize_str(text)
    return [word for word, _ in splitter.pre_tokenizer.pre_tokenize_str(normalized_text)]


def train_word_tokenizer(texts: Iterable[str], max_words: int | None = None) -> PreTrainedTokenizerFast:
    """Build a tokenizer from the most frequent words of a corpus.

    Args:
        texts: The training texts.
        max_words: The maximum vocabulary size, without the special tokens. `None` keeps every word.

    Returns:
        A tokenizer that encloses each sequence in `<s>` and `</s>`.
    """
    splitter = create_word_splitter()
    word_counts = Counter(word for text in texts for word in split_words(splitter, text))
    words = sorted(word_counts, key=lambda word: (-word_counts[word], word))
    splitter.model = _create_word_level_model(words[:max_words])
    splitter.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>",
        pair="<s> $A </s> $B:1 </s>:1",
        special_tokens=[("<s>", BOS_TOKEN_ID), ("</s>", EOS_TOKEN_ID)],
    )
    return PreTrainedTokenizerFast(tokenizer_object=splitter, split_special_tokens=True, **_SPECIAL_TOKENS)
