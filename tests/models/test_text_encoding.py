"""Word splitting, term hashing and TF-IDF."""

import pytest
import torch
from sklearn.feature_extraction.text import TfidfVectorizer

from latentlang.models.documents.text_encoding import (
    TermBatch,
    TermVocabulary,
    hash_ngrams,
    hash_words,
    split_document_words,
)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("我喜欢北京的天气。", ["我", "喜欢", "北京", "的", "天气"]),
        ("दाँत दिखाता चेहरा।", ["दाँत", "दिखाता", "चेहरा"]),
        ("وَجْهٌ مبتسـم، سعيد", ["وجه", "مبتسم", "سعيد"]),
        ("Straße, ＡBC-1", ["strasse", "abc", "1"]),
    ],
)
def test_text_is_split_into_words_in_each_script(text, expected):
    assert split_document_words(text) == expected


def test_tf_idf_matches_scikit_learn():
    texts = ["aa bb aa", "", "bb cc", "cc cc dd aa"]
    terms = TermBatch.from_documents([hash_words(text.split()) for text in texts])
    vocabulary = TermVocabulary(1)
    vocabulary.fit([terms], max_size=10)
    actual = (vocabulary(terms, binary=False) @ torch.eye(4)).numpy()
    expected = TfidfVectorizer(sublinear_tf=True).fit_transform(texts).toarray()
    # The Gram matrix does not depend on the order of the columns.
    assert actual @ actual.T == pytest.approx(expected @ expected.T, abs=1e-6)


def test_ngrams_do_not_cross_word_boundaries():
    assert sorted(hash_ngrams(["ab", "c"])) == sorted([*hash_ngrams(["ab"]), *hash_ngrams(["c"])])
    assert len(hash_ngrams(["ab"])) == 2 + 3 + 2 + 1
