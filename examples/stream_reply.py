"""Wait for a Twinpod server, and stream one reply from it.

python examples/stream_reply.py [ADDRESS]
"""

import sys

from twinpod import Client

QUESTION = "Why is the sky blue? Answer in two sentences."

address = sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:50051"
with Client(address) as client:
    client.wait_until_ready()
    print(f"> {QUESTION}")
    chat = [{"role": "user", "content": QUESTION}]
    for part in client.generate(chat, max_tokens=96, sampling={"temperature": 0}):
        print(part.text, end="", flush=True)
    seconds = part.timing.prefill.ToNanoseconds() / 1e9 + part.timing.decode.ToNanoseconds() / 1e9
    print(f"\n({part.usage.completion_token_count} tokens in {seconds:.1f} s)")
