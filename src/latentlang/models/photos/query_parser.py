"""Parsing of "and", "or" and "not" in a description. The text encoder embeds "without a hat" close to "a hat"."""

import re
import unicodedata
from collections.abc import Container, Iterable
from typing import NamedTuple

from latentlang.utils.exceptions import DoubleNegationError, UnsupportedNegationError

MAX_PHRASE_COUNT = 16

_FUNCTION_WORDS = r"(?:(?:but|and|with|that|which|who|is|are|has|have|there)\s+)*"
_NEGATION = re.compile(
    rf"""(?:^|,?\s+){_FUNCTION_WORDS}(?:
        (?:(?:anything|everything|all)\s+(?:but|except(?:\s+for)?|other\s+than)|without|w/o|except(?:\s+for)?
        |excluding|other\s+than|lacking|free\s+of|not|neither|(?:is|are|does|do)n['’]t(?:\s+have)?)\s+
    )
    # "No" is a negation only where a phrase starts, so that "a no-entry sign" and "cachorro no parque" have none.
    |(?:^|,\s*|\s(?=with|and|but|has|have)){_FUNCTION_WORDS}(?:no|zero)\s+(?!\w+\s+signs?\b)
    |(?:^|\s)-(?=[^\W\d])""",
    re.IGNORECASE | re.VERBOSE,
)
_TRAILING_NOT = re.compile(r"(?:not|n['’]t)\s+$", re.IGNORECASE)
_PERSON_NEGATION = re.compile(r"\b(?:nobody|no[ -]one)(?: there| in it)?\b", re.IGNORECASE)
_FREE_SUFFIX = re.compile(r"^(\w+)(?<!ing)[ -]free$", re.IGNORECASE)  # "a gluten-free cake" is a noun phrase
_CONNECTIVE = re.compile(r"(,?\s+(?:and|or|nor)\s+|,\s+)", re.IGNORECASE)
_DETERMINER = re.compile(r"(?:an?|the|some|any|several|many|one|two|three|four|\d+)\s", re.IGNORECASE)
_EMPTY_SUBJECT = re.compile(
    r"(?:an? |any )?(?:anything|everything|something|(?:photo|picture|image)s?|)", re.IGNORECASE
)

# A negation inside quotation marks or inside the name of a sign is part of a noun phrase: "a do not disturb sign".
_LITERAL_SPAN = re.compile(
    r"""["“][^"“”]+["”]
    |\b(?:do\s+not|don['’]t)\s+\w+(?:\s+\w+)?\s+(?:sign|label|notice|sticker|tag|tape)s?\b
    |\b(?:an?|the)\s+(?:not|no)\s+(?:\w+\s+){1,2}(?:sign|label|notice|sticker|symbol)s?\b
    |\bminus\s+(?:sign|symbol|button|key)s?\b""",
    re.IGNORECASE | re.VERBOSE,
)
_LITERAL_PLACEHOLDER = "\ufffc"  # the object replacement character
# In "a dog with no collar running on grass", the participle or preposition starts a modifier of the dog.
_SUBJECT_MODIFIER = re.compile(
    r"\s+(?:\w{2,}ing\s+(?=on|in|at|near|through|across|along|by|down|up|with|an?\s|the\s)"
    r"|(?:running|walking|sitting|standing|lying|jumping|swimming|playing|sleeping)$"
    r"|(?:on|in|at|near|beside|under)\s+(?!(?:its?|his|her|him|their|them)\b))",
    re.IGNORECASE,
)
_REPEATED_LETTER = re.compile(r"([a-z])\1{3,}", re.IGNORECASE)

# The negations of widely spoken languages, and the English ones that the rules above do not parse.
_UNSUPPORTED_NEGATION = re.compile(
    r"\b(never|none|nothing(?! but)|minus|\w+n['’]t|\w{3,}(s[ıiuü]z)|yok|değil"
    r"|ohne|kein\w*|nicht|\w{4,}frei(e[nmrs]?)?|sans(?![ -]serif)|aucune?|pas (de|d['’]\w+|une?)|sin|ning[uú]n\w*|senza"
    r"|nessun\w*|sem|não|zonder|geen|niet|utan|uten|uden|ingen|inte|ikke|ilman|bez|nie|fără|nélkül|olmadan|olmayan"
    r"|ei \w+[aä]|tanpa|tidak|bukan|không|bila|без|не|нет|χωρίς|όχι|ללא|בלי|بدون|بلا|ليس|بغیر)\b"
    r"|बिना|नहीं|ছাড়া|ไม่|(?<![沉淹出埋吞])[没沒]有?|不[戴带帶穿是含在]|[无無](?![人线線花])|없|않|なし|ない",
    re.IGNORECASE,
)
_SCANDINAVIAN = re.compile(r"\b(och|og|med|på|ett?)\b|[åäæø]", re.IGNORECASE)  # where "sin" means "its"


class ParsedQuery(NamedTuple):
    """A description in conjunctive normal form."""

    required: list[list[str]]  # each clause must hold, and holds if any of its phrases does
    excluded: list[str]

    @property
    def phrases(self) -> list[str]:
        """All the required and excluded phrases."""
        return [*(phrase for clause in self.required for phrase in clause), *self.excluded]

    def __str__(self) -> str:
        has_several_terms = len(self.required) + len(self.excluded) > 1

        def format_clause(clause: list[str]) -> str:
            text = " or ".join(f"[{phrase}]" for phrase in clause)
            return f"({text})" if len(clause) > 1 and has_several_terms else text

        return " and ".join([*map(format_clause, self.required), *(f"not [{phrase}]" for phrase in self.excluded)])


def parse_query(
    description: str,
    without: Iterable[str] = (),
    known_phrases: Container[str] = (),
    animate_phrases: Container[str] = (),
) -> ParsedQuery:
    """Parse a description into phrases that are required and phrases that are excluded.

    Args:
        description: The user's text. It may be empty.
        without: More phrases to exclude.
        known_phrases: Phrases that are never split, such as "fish and chips".
        animate_phrases: The phrases that name a person or an animal, each with its article.

    Returns:
        The parsed query.
    """
    literals: list[str] = []

    def mask_literal(match: re.Match[str]) -> str:
        literals.append(match[0])
        return f"{_LITERAL_PLACEHOLDER}{len(literals) - 1}{_LITERAL_PLACEHOLDER}"

    def mask_literals(text: str) -> str:
        return _LITERAL_SPAN.sub(mask_literal, " ".join(text.replace(_LITERAL_PLACEHOLDER, " ").split()))

    def restore_literals(phrase: str) -> str:
        pattern = rf"{_LITERAL_PLACEHOLDER}(\d+){_LITERAL_PLACEHOLDER}"
        return re.sub(pattern, lambda match: literals[int(match[1])], phrase)

    masked_description, *masked_without = map(mask_literals, (description, *without))
    query = _parse_masked_query(masked_description, masked_without, known_phrases, animate_phrases)
    return ParsedQuery(
        required=[list(map(restore_literals, clause)) for clause in query.required],
        excluded=list(map(restore_literals, query.excluded)),
    )


def validate_phrase(phrase: str) -> None:
    """Reject a phrase that has no letter, digit or emoji, or is one repeated letter.

    Args:
        phrase: One phrase of a description.
    """
    has_content = any(character.isalnum() or unicodedata.category(character) == "So" for character in phrase)
    if not has_content or _REPEATED_LETTER.fullmatch(phrase.strip()):
        raise ValueError(f"The description {phrase!r} contains no word. Describe what the images show")


def is_affirmative(description: str) -> bool:
    """Check that a description has no negation, in any language that this module detects.

    Args:
        description: The text.

    Returns:
        Whether it parses, and excludes nothing.
    """
    try:
        return not parse_query(description).excluded
    except ValueError:
        return False


def _parse_masked_query(
    description: str, without: list[str], known_phrases: Container[str], animate_phrases: Container[str]
) -> ParsedQuery:
    for text in without:
        if _NEGATION.search(text):
            message = f"without={text!r} is a double negation. Pass only the phrase to exclude"
            raise DoubleNegationError(message, text=text)

    subject, negated_texts = _split_negations(description, known_phrases, animate_phrases)
    excluded = []
    for text in (*negated_texts, *without):
        for item in _split_at_commas(text, known_phrases):
            excluded += [phrase for clause in _split_clauses(item, known_phrases) for phrase in clause]
    has_no_subject = bool(negated_texts and _EMPTY_SUBJECT.fullmatch(subject))
    query = ParsedQuery([] if has_no_subject else _split_clauses(subject, known_phrases), excluded)

    if len(query.phrases) > MAX_PHRASE_COUNT:
        raise ValueError(
            f"The description has {len(query.phrases)} phrases, which exceeds the limit of {MAX_PHRASE_COUNT}"
        )
    for phrase in query.phrases:
        if negation := _find_unsupported_negation(phrase):
            raise UnsupportedNegationError(
                f"The text encoder would ignore the negation {negation!r}, and match the opposite. "
                "Describe what the images show, and pass what they must not show as `without` (--without)",
                negation=negation,
            )
    return query


def _split_negations(
    description: str, known_phrases: Container[str], animate_phrases: Container[str]
) -> tuple[str, list[str]]:
    """Return the text before the first negation, and the text after each negation."""
    normalized = _FREE_SUFFIX.sub(r"no \1", _PERSON_NEGATION.sub("no person", description.rstrip(". ")))
    subject, *negated_texts = _NEGATION.split(normalized)
    for index, match in enumerate(_NEGATION.finditer(normalized)):
        is_adjective = f"something {negated_texts[index].lower()}" in known_phrases
        if is_adjective and _TRAILING_NOT.search(match[0]):
            negated_texts[index] = _insert_adjective(subject, negated_texts[index])
    if negated_texts:
        modifier = _find_subject_modifier(subject, negated_texts[-1], animate_phrases)
        subject += modifier
        negated_texts[-1] = negated_texts[-1].removesuffix(modifier)
    return subject, negated_texts


def _find_subject_modifier(subject: str, negated_text: str, animate_phrases: Container[str]) -> str:
    """Return the end of `negated_text` that describes an animate `subject`. In "no people swimming" there is none."""

    def is_animate(phrase: str) -> bool:
        noun = phrase.lower().rpartition(" ")[2]
        stems = (noun, noun.removesuffix("s"))
        return any(article + stem in animate_phrases for stem in stems for article in ("", "a ", "an "))

    match = _SUBJECT_MODIFIER.search(negated_text)
    if not (match and is_animate(subject)):
        return ""
    noun_phrase = negated_text[: match.start()]
    is_article = noun_phrase.lower() in ("a", "an", "the", "any")
    return "" if is_article or is_animate(noun_phrase) else negated_text[match.start() :]


def _split_at_commas(text: str, known_phrases: Container[str]) -> list[str]:
    """Return the items of a list. A comma after an adjective, as in "a big, black dog", separates nothing."""
    items: list[str] = []
    for part in re.split(r",\s*(?!\d)(?:(?:and|or|nor)\s+)?", text):
        previous_word = items[-1].lower().rpartition(" ")[2] if items else ""
        if " " in part and f"something {previous_word}" in known_phrases and not _DETERMINER.match(part):
            items[-1] += f", {part}"
        elif part:
            items.append(part)
    return items


def _insert_adjective(noun_phrase: str, adjective: str) -> str:
    """Return "a black dog" for "a dog that is not black", which must not exclude everything that is black."""
    match = re.fullmatch(r"(an? |the )?(\w+(?: \w+)?)", noun_phrase, re.IGNORECASE)
    if not match:
        return adjective
    article = "an " if adjective[0].lower() in "aeiou" else "a "
    return f"{article if match[1] else ''}{adjective} {match[2]}"


def _find_unsupported_negation(phrase: str) -> str | None:
    for match in _UNSUPPORTED_NEGATION.finditer(phrase):
        if not (match[0].lower() == "sin" and _SCANDINAVIAN.search(phrase)):
            return match[0]
    return None


def _split_clauses(text: str, known_phrases: Container[str]) -> list[list[str]]:
    """Return clauses, split at each connective before a determiner or a single word: not "a black and white dog"."""
    if not text:
        return []
    if any(prefix + text.lower() in known_phrases for prefix in ("", "a ", "something ")):
        return [[text]]
    first_part, *tokens = _CONNECTIVE.split(text)
    separators, parts = tokens[::2], tokens[1::2]
    connectives = [separator.strip(", ").lower() for separator in separators]
    clauses = [[first_part]]
    for index, part in enumerate(parts):
        connective = next(filter(None, connectives[index:]), None)  # a comma takes the list's next connective
        starts_phrase = _DETERMINER.match(part) or " " not in part
        if not (connective and starts_phrase):
            clauses[-1][-1] += separators[index] + part
        elif connective == "and":
            clauses.append([part])
        else:
            clauses[-1].append(part)
    return clauses
