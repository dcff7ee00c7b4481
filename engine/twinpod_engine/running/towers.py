"""Checks each medium's data, and takes it through the model's tower: images, video and audio."""

import math
from bisect import bisect_right

import numpy as np
import torch
from torch import Tensor

from twinpod_engine.api.errors import StartError
from twinpod_engine.api.submission import (
    AudioIntake,
    ImageIntake,
    Intake,
    MediaKey,
    MediaSpan,
    Pixels,
)
from twinpod_engine.device.transfer import upload
from twinpod_engine.models.model import Model
from twinpod_engine.models.multimodal import AudioTower, MultimodalModel
from twinpod_engine.models.vision_language import VisionLanguageModel
from twinpod_engine.running.media import TowerRunner

_LOUDEST = 2.0**32  # Samples lie around 1. Up to here, their power is still finite in float32.


def tower_runner(model: Model, intake: Intake | None) -> TowerRunner | None:
    """With no `intake`, a model that has a tower takes text alone."""
    match model, intake:
        case VisionLanguageModel() as model, ImageIntake() as intake:
            return VisionRunner(model, intake)
        case MultimodalModel(tower=AudioTower() as tower) as model, AudioIntake() as intake:
            return AudioRunner(model, tower, intake)
        case MultimodalModel(reads_text=False), _:
            raise StartError("this model hears only audio, but its tokenizer has no audio settings")
    return None


class VisionRunner(TowerRunner):
    def __init__(self, model: VisionLanguageModel, intake: ImageIntake) -> None:
        super().__init__(model)
        self._model, self._intake = model, intake
        self._mean, self._std = torch.tensor((intake.mean, intake.std), device=self._device)
        if not model.tower.takes(intake.largest_views, *intake.largest_grid):
            raise StartError("the tokenizer's image settings do not fit the model's tower")

    def feature_count(self, span: MediaSpan) -> int:
        return self._model.feature_count(span)

    def feature_id(self, span: MediaSpan) -> int | None:
        return self._intake.video_feature_id if span.frames else self._intake.feature_id

    def takes(self, key: MediaKey, pixels: Pixels) -> bool:
        tower, shapes = self._model.tower, [view.shape[:2] for view in pixels]
        if not key.frames:
            return tower.takes(shapes, key.rows, key.columns)
        fits = (tower.takes([shape], key.rows, key.columns) for shape in shapes)
        return len(shapes) == key.frames and all(fits)

    def _encode(self, span: MediaSpan, pixels: Pixels) -> Tensor:
        encode = self._encode_video if span.frames else self._encode_image
        return encode(pixels, span.rows, span.columns)

    def _encode_the_largest(self) -> None:
        views = [np.zeros((*size, 3), np.uint8) for size in self._intake.largest_views]
        self._encode_image(views, *self._intake.largest_grid)

    def _encode_image(self, pixels: Pixels, rows: int, columns: int) -> Tensor:
        normalized = (
            (upload(view, self._device) / 255 - self._mean) / self._std for view in pixels
        )
        views = [view.to(self._model.setup.dtype) for view in normalized]
        return self._model.tower.forward(views, rows, columns)

    def _encode_video(self, frames: Pixels, rows: int, columns: int) -> Tensor:
        """Frames meet only within a patch, so they go in runs that take an image's memory."""
        depth = self._model.tower.frames_per_patch
        run = max(math.prod(self._intake.largest_grid) // (rows * columns * depth), 1) * depth
        count = len(frames) // depth * self._model.tower.feature_count(rows, columns)
        features = self.room_for(count)
        for index, piece in enumerate(features.split(run * count // len(frames))):
            piece.copy_(self._encode_image(frames[index * run : (index + 1) * run], rows, columns))
        return features


class AudioRunner(TowerRunner):
    def __init__(self, model: MultimodalModel, tower: AudioTower, intake: AudioIntake) -> None:
        super().__init__(model)
        self._tower, self._feature_id = tower, intake.feature_id
        if not tower.feature_count(intake.most_samples):
            raise StartError("the tokenizer's audio settings do not fit the model's tower")
        self._most_samples = bisect_right(
            range(1, intake.most_samples + 1), model.setup.context_length, key=tower.feature_count
        )

    def feature_count(self, span: MediaSpan) -> int:
        return self._tower.feature_count(span.samples) if span.samples <= self._most_samples else 0

    def feature_id(self, span: MediaSpan) -> int:
        return self._feature_id

    def takes(self, key: MediaKey, pixels: Pixels) -> bool:
        if [each.shape for each in pixels] != [(key.samples,)] or pixels[0].dtype != np.float32:
            return False
        return bool(-_LOUDEST <= pixels[0].min() <= pixels[0].max() <= _LOUDEST)  # NaN fails too

    def _encode(self, span: MediaSpan, pixels: Pixels) -> Tensor:
        return self._tower.forward(upload(pixels[0], self._device))

    def _encode_the_largest(self) -> None:
        if self._most_samples:
            self._tower.forward(torch.zeros(self._most_samples, device=self._device))
