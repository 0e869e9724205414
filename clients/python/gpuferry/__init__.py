"""Move bytes between processes' GPU and host memory through the node's gpuferry daemon."""

from gpuferry import aio
from gpuferry._shared.old_names import keep_old_modules as _keep_old_modules
from gpuferry.blocking import Client, Lease, Prepared, Region, RemoteRegion, Transfer, connect
from gpuferry.embedding import Embedded, embedded
from gpuferry.errors import (
    AccessDenied,
    Cancelled,
    DeadlineExceeded,
    DeviceError,
    Error,
    InvalidRequest,
    LimitExceeded,
    NotFound,
    Unavailable,
    Unsupported,
)
from gpuferry.selection import Part, Selection
from gpuferry.transfers import Receipt

__version__ = "0.2.0"

__all__ = [
    "AccessDenied",
    "Cancelled",
    "Client",
    "DeadlineExceeded",
    "DeviceError",
    "Embedded",
    "Error",
    "InvalidRequest",
    "Lease",
    "LimitExceeded",
    "NotFound",
    "Part",
    "Prepared",
    "Receipt",
    "Region",
    "RemoteRegion",
    "Selection",
    "Transfer",
    "Unavailable",
    "Unsupported",
    "aio",
    "connect",
    "embedded",
]

_keep_old_modules(__name__)
