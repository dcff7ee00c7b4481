"""The gRPC settings of every hop. gRPC ignores a misspelt option, so tests check the behaviour."""

import json

DEFAULT_ADDRESS = "127.0.0.1:50051"
MAX_MESSAGE_BYTES = 64 * 2**20

Options = list[tuple[str, int | str]]
Metadata = tuple[tuple[str, str], ...]

_BOTH_ENDS: Options = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    # A queued call can be silent for minutes. Pings tell that from a peer that has vanished.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
]


def channel_options() -> Options:
    """Options for a channel that has connections of its own, one to each address of its name."""
    return [
        *_BOTH_ENDS,
        ("grpc.lb_policy_name", "round_robin"),
        # Channels would otherwise share a connection, and so reach only one of a pod's workers.
        ("grpc.use_local_subchannel_pool", 1),
        # Pods start in any order, and the default wait between attempts grows to two minutes.
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 1_000),
        ("grpc.dns_min_time_between_resolutions_ms", 1_000),
        # An http_proxy that is set for downloads would also capture calls to loopback.
        ("grpc.enable_http_proxy", 0),
    ]


def client_options() -> Options:
    """Options for a caller's channel.

    A gRPC server that begins to stop cancels the calls that have arrived but found no handler yet.
    These are sent again, and so to another pod. A call whose reply has begun never is.
    """
    policy = {
        "retryableStatusCodes": ["CANCELLED"],
        "maxAttempts": 3,
        "initialBackoff": "0.05s",
        "maxBackoff": "0.05s",
        "backoffMultiplier": 1,
    }
    config = {"methodConfig": [{"name": [{}], "retryPolicy": policy}]}
    return [
        *channel_options(),
        ("grpc.service_config", json.dumps(config)),
        ("grpc.per_rpc_retry_buffer_size", MAX_MESSAGE_BYTES),
    ]


def server_options(*, share_port: bool = False) -> Options:
    """Options for a server. Only servers that all set `share_port` can listen on one port."""
    return [
        *_BOTH_ENDS,
        ("grpc.so_reuseport", int(share_port)),
        # By default a server hangs up on a client that pings more than once in five minutes.
        ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
        ("grpc.keepalive_permit_without_calls", 1),
        # By default a burst of over 1,000 calls is cancelled at random, before any handler runs.
        ("grpc.server.max_pending_requests", 100_000),
        ("grpc.server.max_pending_requests_hard_limit", 100_000),
    ]


def bearer(key: str | None) -> Metadata:
    return (("authorization", f"Bearer {key.strip()}"),) if key else ()
