"""Idefics3 and SmolVLM: SigLIP on each tile, with neighbouring patches folded into one feature."""

from collections.abc import Sequence

import torch
from torch import Tensor

from twinpod_engine.layers.linear import Linear
from twinpod_engine.layers.setup import ModelSetup
from twinpod_engine.layers.vision import squares
from twinpod_engine.models import clip
from twinpod_engine.models.vision_language import Shapes, Tower, VisionLanguageModel


class Idefics3Tower(Tower):
    sources = clip.SOURCES | {"projector": ["connector.modality_projection.proj"]}

    def __init__(self, setup: ModelSetup) -> None:
        super().__init__()
        config = setup.whole_config.vision_config
        self.tile: int = config.image_size
        self.patches_a_side: int = config.image_size // config.patch_size
        self.fold: int = setup.whole_config.scale_factor
        self.body = clip.Siglip(setup, config)
        self.projector = Linear(setup, config.hidden_size * self.fold**2, setup.config.hidden_size)

    def feature_count(self, rows: int, columns: int) -> int:
        return (rows * columns + 1) * (self.patches_a_side // self.fold) ** 2

    def takes(self, shapes: Shapes, rows: int, columns: int) -> bool:
        canvas = [(rows * self.tile, columns * self.tile)] if rows * columns else []
        return list(shapes) == [*canvas, (self.tile, self.tile)]

    def forward(self, views: Sequence[Tensor], rows: int, columns: int) -> Tensor:
        tiles = torch.cat([squares(view, self.tile).flatten(0, 1) for view in views])
        patches = self.body(tiles).unflatten(1, (self.patches_a_side, -1))
        return self.projector.forward(squares(patches, self.fold).flatten(0, 2).flatten(1))


class Idefics3ForConditionalGeneration(VisionLanguageModel):
    def build_tower(self, setup: ModelSetup) -> Tower:
        return Idefics3Tower(setup)
