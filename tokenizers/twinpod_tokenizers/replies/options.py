"""The settings that pick a tool parser."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, slots=True, kw_only=True)
class ToolParserOptions:
    """Each field is the command-line flag of the same name."""

    tool_call_parser: str | None = None
    tool_parser_plugin: Path | None = None
