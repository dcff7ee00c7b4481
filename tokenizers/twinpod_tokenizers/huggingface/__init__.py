"""Hugging Face tokenizers, on the `tokenizers` library and Jinja.

transformers is the reference for their ids, but is not imported: its tokenizer classes load torch
wherever that is installed.
"""
