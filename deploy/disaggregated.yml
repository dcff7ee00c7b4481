# Prefill and decode on a GPU each. See docs/disaggregation.md.
# docker compose -f docker-compose.yml -f deploy/disaggregated.yml up
# Pages move through CUDA IPC only if the engines see both GPUs, and share their PID and IPC
# namespaces.
services:
  # Holds the namespaces. If an engine held them, its exit would kill the other.
  namespaces:
    image: busybox:1.37
    command: [sleep, infinity]
    init: true
    user: "1000"
    ipc: shareable
    shm_size: 8gb
    network_mode: none
    restart: unless-stopped

  engine:
    command: [engine, --host=0.0.0.0, --port=50052, --enable-kv-transfer, --role=decode]
    environment: {CUDA_VISIBLE_DEVICES: "0,1"} # An engine runs on the first GPU listed.
    pid: service:namespaces
    ipc: service:namespaces
    deploy:
      resources:
        reservations:
          devices: !override
            - {driver: nvidia, device_ids: ["0", "1"], capabilities: [gpu]}

  prefill:
    extends: {file: docker-compose.yml, service: engine}
    command: [engine, --host=0.0.0.0, --port=50052, --enable-kv-transfer, --role=prefill]
    environment: {CUDA_VISIBLE_DEVICES: "1,0"}
    pid: service:namespaces
    ipc: service:namespaces
    deploy:
      resources:
        reservations:
          devices: !override
            - {driver: nvidia, device_ids: ["0", "1"], capabilities: [gpu]}

  tokenizer:
    command:
      - tokenizer
      - --host=0.0.0.0
      - --port=50051
      - --http-port=8000
      - --engine=engine:50052
      - --engine=prefill:50052
