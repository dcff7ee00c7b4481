"""The errors that tokenizers raise on purpose. Each message is one line for a person."""


class BundleError(Exception):
    """A model's tokenizer files are missing, damaged or not understood."""


class InvalidPromptError(ValueError):
    """The caller's prompt cannot be encoded. `field` is a path inside it, such as `chat`."""

    def __init__(self, field: str, reason: str) -> None:
        super().__init__(f"{field}: {reason}")
        self.field = field
        self.reason = reason
