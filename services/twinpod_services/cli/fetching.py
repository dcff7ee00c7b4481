"""From MODEL and its flags to files on this machine."""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path

from twinpod_engine.checkpoint_files import checkpoint_file_names, choose_weight_files
from twinpod_engine.options import EngineOptions
from twinpod_services.cli.flags import ModelFlags
from twinpod_services.errors import FatalError
from twinpod_services.hub import find_model
from twinpod_services.model_source import ModelSource
from twinpod_tokenizers.bundle import bundle_file_names


def fetch_tokenizer(model: str, flags: ModelFlags) -> ModelSource:
    if _is_file(model):
        return fetch_model(model, flags, EngineOptions())[0]

    def select(names: list[str]) -> list[str]:
        return bundle_file_names(names, flags.tokenizer_mode)

    return _source(model, flags, find_model(model, select, flags.download_dir, flags.revision))


def fetch_model(
    model: str, flags: ModelFlags, options: EngineOptions
) -> tuple[ModelSource, EngineOptions]:
    """A MODEL that is a file stands for its folder, with that file as --weights-file."""

    def select(names: list[str]) -> list[str]:
        checkpoint = checkpoint_file_names(names, options)
        return bundle_file_names(names, flags.tokenizer_mode) + checkpoint

    if _is_file(model):
        file = Path(model).expanduser().absolute()
        folder, options = file.parent, replace(options, weights_file=file.name)
    else:
        folder = find_model(model, select, flags.download_dir, flags.revision)
    source = _source(model, flags, folder)
    format, names = choose_weight_files((path.name for path in folder.iterdir()), options)
    if format == "gguf" and flags.tokenizer_mode == "auto":
        source = replace(source, gguf_file=folder / names[0])
    return source, replace(options, speculate_model=_fetch_draft(flags, options))


def _fetch_draft(flags: ModelFlags, options: EngineOptions) -> str | None:
    if options.speculate_model is None:
        return None
    select = partial(checkpoint_file_names, options=options.of_draft)
    return str(find_model(options.speculate_model, select, flags.download_dir, None))


def _is_file(given: str) -> bool:
    # Unlike Path's, this test does not raise on a text that is too long to be a file's name.
    return os.path.isfile(os.path.expanduser(given))  # noqa: PTH111, PTH113


def _source(model: str, flags: ModelFlags, folder: Path) -> ModelSource:
    return ModelSource(
        name=flags.served_model_name or model,
        folder=folder,
        tokenizer_mode=flags.tokenizer_mode,
        chat_template=None if flags.chat_template is None else _read_template(flags.chat_template),
        image_overrides=flags.mm_processor_kwargs,
    )


def _read_template(given: str) -> str:
    if not _is_file(given) and ("{{" in given or "{%" in given):
        return given
    try:
        return Path(given).expanduser().read_text(encoding="utf-8")
    except (OSError, UnicodeDecodeError) as error:
        raise FatalError(
            f"--chat-template is neither a template nor a readable file: {error}"
        ) from error
