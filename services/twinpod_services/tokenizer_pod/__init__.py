"""The tokenizer pod. It never imports torch.

A call enters at `grpc_services`, becomes a dataclass of `calls`, finds its model in the `catalog`,
and is answered by `generation`, `embedding` or `tokenization`, the first two through a `link`.
"""
