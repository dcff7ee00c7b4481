"""Guesses a request's next tokens, so that one step can draw several."""
