"""Exception types for the errors that callers handle by type.

The web app replaces their messages, which name flags and parameters, with text that names its own controls. Every
constructor argument after `message` has a default, so that an instance can be unpickled from a worker process.
"""


class ImageReadError(ValueError):
    """An image cannot be opened or decoded.

    Args:
        message: The full error message, which names the image.
        reason: The cause alone, such as "not a known image format".
    """

    def __init__(self, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.reason = reason


class InvalidConceptFileError(ValueError):
    """A file is not a concept file, or is corrupt."""


class EncoderMismatchError(ValueError):
    """A concept was fitted on the features of a different encoder than the model's."""


class MulticlassConceptError(ValueError):
    """An operation that requires a binary concept received a multiclass concept."""


class ContradictoryLabelsError(ValueError):
    """Every positive example of a concept is also a negative example."""


class NegativesWithDescriptionError(ValueError):
    """A model received both a description and negative examples, and cannot combine them."""


class UnsupportedNegationError(ValueError):
    """A description contains a negation that the query parser cannot handle, and that the encoder would ignore.

    Args:
        message: The full error message.
        negation: The negating words.
    """

    def __init__(self, message: str, negation: str = "") -> None:
        super().__init__(message)
        self.negation = negation


class DoubleNegationError(ValueError):
    """A value of `without` contains a negation.

    Args:
        message: The full error message.
        text: The value of `without`.
    """

    def __init__(self, message: str, text: str = "") -> None:
        super().__init__(message)
        self.text = text
