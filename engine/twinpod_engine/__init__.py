"""The engine: token ids in, token ids and embeddings out.

`startup.start_engine` builds an `engine.Engine`, which takes a `submission.Submission` and gives a
`report.Report` each step. Those plain types, `options` and `validation` import no torch, so the
tokenizer pod shares them.
"""
