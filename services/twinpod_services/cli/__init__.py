"""The `twinpod` command. Each subcommand imports what it needs when it runs, so help is fast."""

from twinpod_services.cli.commands import main

__all__ = ["main"]
