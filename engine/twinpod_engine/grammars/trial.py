"""Compiles a grammar once in a process that is allowed to die.

llguidance recurses along references, so a long chain of them overflows the stack, and some short
grammars take minutes. Neither can be caught or stopped on a thread of the engine's.
"""

import subprocess
import sys
import threading

import llguidance

MOST_SECONDS = 5
_STACK_BYTES = 2**20  # half that of llguidance's own threads, which leaves them a margin


def objection(grammar: str, vocabulary_size: int) -> str | None:
    """Say why the grammar is unsafe to compile, if it is. It may still have errors."""
    command = [sys.executable, "-P", __file__, str(vocabulary_size)]
    try:
        trial = subprocess.run(
            command, input=grammar.encode(), capture_output=True, timeout=MOST_SECONDS
        )
    except subprocess.TimeoutExpired:
        return f"it takes more than {MOST_SECONDS} seconds to compile"
    return "its rules or references nest too deeply" if trial.returncode < 0 else None


def _compile(grammar: str, vocabulary_size: int) -> None:
    # The first call takes any special token's name, and the second also builds the lexer.
    llguidance.LLMatcher.validate_grammar(grammar)
    tokenizer = llguidance.LLTokenizer("byte", n_vocab=max(vocabulary_size, 512))
    llguidance.LLMatcher(tokenizer, grammar, log_level=0).compute_bitmask()


if __name__ == "__main__":
    threading.stack_size(_STACK_BYTES)
    arguments = sys.stdin.buffer.read().decode(), int(sys.argv[1])
    threading.Thread(target=_compile, args=arguments).start()
