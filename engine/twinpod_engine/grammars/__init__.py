"""Holds replies to Lark grammars, with llguidance. No tensor, no torch."""
