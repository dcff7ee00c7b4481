from contextlib import ExitStack

import pytest


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture(scope="session")
def seeing_folder(tmp_path_factory):
    """A tiny Pixtral whose template has tools, with an adapter in `lora`."""
    from tests.tiny_adapters import save_adapter
    from tests.tiny_vision_models import save_vision_model

    checkpoint = save_vision_model(
        folder := tmp_path_factory.mktemp("seeing"), "pixtral", max_position_embeddings=1024
    )
    save_adapter(folder / "lora", checkpoint.model, r".*language_model.*_proj")
    template = folder / "chat_template.jinja"
    template.write_text("{{ '<tool_call>' if tools }}" + template.read_text())
    return folder
