"""A failed call, as one line for the person at the terminal."""

import grpc


def describe_failure(error: grpc.RpcError, address: str) -> str:
    line = f"{error.code().name} from {address}: {error.details()}"
    if error.code() is grpc.StatusCode.UNAVAILABLE:
        return f"{line} (is `twinpod serve` up?)"
    return line
