"""BERT encoders on the PyTorch kernels, against transformers and sentence-transformers."""

import pytest
import torch
from sentence_transformers import SentenceTransformer

from tests.engine.checkpoints import editing_tensors
from tests.engine.driving import embedding, random_tokens, serve, start_on_cpu
from tests.engine.reference import assert_vector, final_states
from tests.tiny_models import save_tiny_model


def test_packed_texts_do_not_see_each_other(bert):
    engine = start_on_cpu(bert.folder, max_num_seqs=3, max_num_batched_tokens=8)
    texts = [embedding(random_tokens(length)) for length in (5, 1, 1, 512, 33, 33, 2)]
    for reply in serve(engine, *texts):
        assert_vector(reply, final_states(bert.reference, reply.submission.prompt).mean(0))


def test_xlm_roberta_counts_positions_from_after_its_padding(tmp_path):
    reference = save_tiny_model(tmp_path, "xlm-roberta", type_vocab_size=1)
    engine = start_on_cpu(tmp_path)
    assert engine.capabilities.context_length == 510
    for reply in serve(engine, embedding(random_tokens(7)), embedding(random_tokens(510))):
        assert_vector(reply, final_states(reference, reply.submission.prompt).mean(0))


def test_tensor_names_may_carry_the_prefix_of_a_model_with_a_head(tmp_path):
    reference = save_tiny_model(tmp_path, "bert")
    with editing_tensors(tmp_path) as tensors:
        tensors["embeddings.position_ids"] = torch.arange(512)[None]
        tensors |= {f"bert.{name}": tensors.pop(name) for name in list(tensors)}
    (reply,) = serve(start_on_cpu(tmp_path), embedding([5, 6, 7]))
    assert_vector(reply, final_states(reference, [5, 6, 7]).mean(0))


@pytest.mark.parametrize("model", ["minilm_folder", "e5_folder"])
def test_published_models_give_the_vectors_of_sentence_transformers(model, request):
    folder = request.getfixturevalue(model)
    reference, engine = SentenceTransformer(str(folder), device="cpu"), start_on_cpu(folder)
    texts = ["tea", "query: how long should green tea steep?", "Water, then leaves. " * 20]
    replies = serve(engine, *map(embedding, reference.tokenizer(texts).input_ids))
    assert engine.capabilities.context_length == reference.max_seq_length
    for reply, vector in zip(replies, reference.encode(texts), strict=True):
        assert_vector(reply, torch.tensor(vector))
