"""Logs go to standard error, as text or as a JSON object a line."""

import json
import logging
from datetime import UTC, datetime

from twinpod_services.pod_options import LogFormat

usage_log = logging.getLogger("twinpod_services.usage")


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["error"] = self.formatException(record.exc_info)
        return json.dumps(line)


def start_logging(format: LogFormat) -> None:
    """Usage records are for programs, so only JSON has them."""
    text = logging.Formatter("%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter() if format == "json" else text)
    handler.addFilter(_is_not_about_a_malformed_request)
    logging.basicConfig(handlers=[handler], force=True)
    for package in ("twinpod_services", "twinpod_engine"):
        logging.getLogger(package).setLevel(logging.INFO)
    usage_log.disabled = format != "json"


def _is_not_about_a_malformed_request(record: logging.LogRecord) -> bool:
    """aiohttp would quote its bytes, which can hold a key or a prompt."""
    kind = record.exc_info[0] if record.exc_info else None
    return kind is None or kind.__module__ != "aiohttp.http_exceptions"
