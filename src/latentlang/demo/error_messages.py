"""Error messages for the web app's users.

The library's messages name flags and parameters. These name the app's controls instead.
"""

from latentlang.utils.exceptions import (
    ContradictoryLabelsError,
    DoubleNegationError,
    EncoderMismatchError,
    InvalidConceptFileError,
    MulticlassConceptError,
    NegativesWithDescriptionError,
    UnsupportedNegationError,
)


def format_error_message(error: Exception) -> str:
    """Convert an exception into text for the browser.

    Args:
        error: Any exception raised while handling a request or indexing images.

    Returns:
        The message for this exception type. Any other `ValueError` or `OSError` keeps its own message, and an
        unexpected type gets a generic one.
    """
    match error:
        case UnsupportedNegationError(negation=negation):
            return (
                f"The model would misread {negation!r}, and find the opposite. Say what the images do show, "
                "and put what they must not show under “Without”."
            )
        case DoubleNegationError(text=text):
            return f"Under “Without”, name only the unwanted thing: {text!r} is a double negation."
        case EncoderMismatchError():
            return (
                "Another model made this concept. Open it in the other tab, or start latentlang demo with that model."
            )
        case MulticlassConceptError():
            return "This concept sorts into classes, and takes no words. To search by words, press New."
        case NegativesWithDescriptionError():
            return (
                "This model cannot use words and a No together. "
                "Delete the words and press Search, or do without any No."
            )
        case ContradictoryLabelsError():
            return "Every Yes also has a No, on a copy of it. Take one of them back."
        case InvalidConceptFileError():
            return "This is not a concept file, or it is corrupt. Try another copy."
        case OSError(strerror=str(system_message)) if system_message:  # `str(error)` would reveal a server path.
            return f"{system_message}. Check that the disk has free space and is writable, and try again."
        case ValueError() | OSError():
            return str(error)
        case _:
            return "That failed. Try again. If it goes on, the terminal that runs latentlang says why."
