"""Runs the tower on new spans, keeps their features, and lays those over a step's embeddings."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from twinpod_engine.api.submission import MediaKey, MediaSpan, Pixels
from twinpod_engine.device.transfer import upload
from twinpod_engine.models.multimodal import MultimodalModel
from twinpod_engine.scheduling.plan import Admission, Plan


class Overlay(NamedTuple):
    """The embeddings that features replace in one step."""

    tokens: Tensor  # [features] their places in the step
    features: Tensor  # [features, the model's feature_size]
    ends: Tensor | None = None  # [features] each one's image's last position, if it sees that far

    def last_visible(self, positions: Tensor) -> Tensor | None:
        return None if self.ends is None else positions.index_copy(0, self.tokens, self.ends)


class TowerRunner(ABC):
    """All that is the same for every medium. `towers` has the rest."""

    def __init__(self, model: MultimodalModel) -> None:
        self.sees_ahead = model.sees_whole_images
        self._device = device = model.setup.device
        self._no_features = torch.empty(
            0, model.feature_size, dtype=model.setup.dtype, device=device
        )
        self._features: dict[MediaKey, Tensor] = {}
        # By row, until it is past the last: each span's key, with the positions of its features.
        self._spans: dict[int, list[tuple[MediaKey, NDArray[np.intp]]]] = {}

    @abstractmethod
    def feature_count(self, span: MediaSpan) -> int:
        """0 for a span that the model cannot take."""

    @abstractmethod
    def feature_id(self, span: MediaSpan) -> int | None: ...

    @abstractmethod
    def takes(self, key: MediaKey, pixels: Pixels) -> bool:
        """Whether the data fits its span. It comes from another process."""

    @abstractmethod
    def _encode(self, span: MediaSpan, pixels: Pixels) -> Tensor: ...

    @abstractmethod
    def _encode_the_largest(self) -> None: ...

    def prepare(self, plan: Plan) -> Overlay | None:
        """None for a step with no span's tokens."""
        for key in plan.evictions:
            del self._features[key]
        for key, span, pixels in plan.encodings:
            self._features[key] = self._encode(span, pixels)
        for admission in plan.admissions:
            self._admit(admission)
        return None if self._spans.keys().isdisjoint(plan.rows) else self._overlay(plan)

    def dummy_overlay(self) -> Overlay:
        """One that replaces nothing, and takes the kernels of a step with a span."""
        nothing = self._no_features[:, 0]
        return Overlay(
            nothing.long(), self._no_features, nothing.int() if self.sees_ahead else None
        )

    @contextmanager
    def at_its_fullest(self, cache_tokens: int) -> Iterator[Tensor]:
        """For measuring memory: take that of a full cache, and encode the largest span."""
        full = self.room_for(cache_tokens)
        self._encode_the_largest()
        yield full

    def room_for(self, count: int) -> Tensor:
        return self._no_features.new_empty(count, self._no_features.shape[1])

    def _admit(self, admission: Admission) -> None:
        self._spans.pop(admission.row, None)
        if admission.images:
            ids, spans = np.array(admission.tokens), []
            for span in admission.images:
                places = np.flatnonzero(ids[span.start : span.end] == self.feature_id(span))
                spans.append((span.key(admission.salt), span.start + places))
            self._spans[admission.row] = spans

    def _overlay(self, plan: Plan) -> Overlay | None:
        tokens, features, ends = [], [], []
        entries = plan.rows, plan.counts, plan.lengths, accumulate(plan.counts)
        for row, count, length, end in zip(*entries, strict=True):
            if (spans := self._spans.get(row)) is None:
                continue
            for key, positions in spans:
                first, last = positions.searchsorted((length - count, length))
                if first < last:
                    tokens.append(positions[first:last] + end - length)
                    features.append(self._features[key][first:last])
                    ends.append(np.full(last - first, positions[-1], np.int32))
            if length > spans[-1][1][-1]:
                del self._spans[row]
        if not features:
            return None
        overlay = Overlay(upload(np.concat(tokens), self._device), torch.cat(features))
        return (
            overlay._replace(ends=upload(np.concat(ends), self._device))
            if self.sees_ahead
            else overlay
        )
