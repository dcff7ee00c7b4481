#!/bin/sh
# Each service, with no .proto file at hand: examples/grpcurl.sh [ADDRESS]
set -eu
address=${1:-127.0.0.1:50051}

call() {
    echo "# $1"
    grpcurl -plaintext -d "$2" "$address" "twinpod.v1.$1"
}

call ModelService/ListModels '{}'
call TokenizeService/Tokenize '{"prompt": {"text": "green tea"}}'
call EmbedService/Embed '{"inputs": [{"text": "green tea"}], "dimensions": 4}'
call GenerateService/Generate '{
    "prompt": {"chat": {"messages": [{"role": "ROLE_USER", "content": [{"text": "Why is the sky blue?"}]}]}},
    "max_tokens": 32,
    "whole_choices": true
}'
