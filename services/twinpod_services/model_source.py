"""What the command line says of a model, in a form that can be handed to another process."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from twinpod_tokenizers.bundle import Bundle, TokenizerMode


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelSource:
    name: str
    folder: Path
    tokenizer_mode: TokenizerMode
    chat_template: str | None
    image_overrides: Mapping[str, Any] | None = None

    def read_bundle(self) -> Bundle:
        return Bundle.from_folder(
            self.folder, self.tokenizer_mode, self.chat_template, self.image_overrides
        )
