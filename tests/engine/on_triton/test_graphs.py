import gc

import pytest
import torch

from twinpod_engine.device.graphs import capture

pytestmark = pytest.mark.gpu


def test_a_graph_that_is_garbage_does_not_break_a_capture():
    ones = torch.ones(4, device="cuda")
    holder = [capture([lambda: ones + 1], "the first")]
    holder[0].append(holder[0])  # Only the collector frees a cycle.

    def launch():
        if torch.cuda.is_current_stream_capturing():
            holder.clear()
            _ = [[] for _ in range(len(gc.get_objects()))]  # enough to set off a full collection
        return ones + 2

    [graph] = capture([launch], "the second")
    assert graph.replay().tolist() == [3] * 4
    assert gc.isenabled()
