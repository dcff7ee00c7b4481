"""Stream one reply: python examples/stream_reply.py [ADDRESS]"""

import sys

from twinpod import Client

chat = [{"role": "user", "content": "Why is the sky blue? Answer in two sentences."}]

with Client(*sys.argv[1:]) as client:
    for part in client.generate(chat, max_tokens=96, sampling={"temperature": 0}):
        print(part.text, end="", flush=True)
    print(f"\n({part.usage.completion_token_count} tokens)")
