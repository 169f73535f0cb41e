"""The web app of `latentlang demo`, in which a user teaches a few-shot model a concept."""
