"""Stream one reply with grpcio and the generated stubs alone: python from_stubs.py [ADDRESS]"""

import sys

import grpc

from twinpod.v1.generate_pb2 import GenerateRequest, Sampling
from twinpod.v1.generate_pb2_grpc import GenerateServiceStub
from twinpod.v1.prompt_pb2 import ROLE_USER, Chat, ContentPart, Message, Prompt

question = ContentPart(text="Why is the sky blue? Answer in two sentences.")
request = GenerateRequest(
    prompt=Prompt(chat=Chat(messages=[Message(role=ROLE_USER, content=[question])])),
    max_tokens=96,
    sampling=Sampling(temperature=0),
)

with grpc.insecure_channel(sys.argv[1] if sys.argv[1:] else "127.0.0.1:50051") as channel:
    for part in GenerateServiceStub(channel).Generate(request):
        print(part.text, end="", flush=True)
    print(f"\n({part.usage.completion_token_count} tokens)")
