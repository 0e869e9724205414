"""Show a daemon's kept and open regions, for `gpuferry regions`."""

from datetime import timedelta

from rich.console import Group
from rich.filesize import decimal
from rich.text import Text

from gpuferry.cli.status import table
from gpuferry.v1.ferry_pb2 import RegionsResponse, RegionStatus


def shown(listed: RegionsResponse) -> Group:
    if not listed.regions:
        return Group(Text("No region is kept or open."))
    rows = (
        (
            *(it.name or "-", it.tenant, decimal(it.nbytes), it.parts, ", ".join(it.devices)),
            _holders(it),
            _duration(it.age),
        )
        for it in listed.regions
    )
    rest = [Text(f"And {listed.omitted} more.")] if listed.omitted else []
    return Group(table("name,tenant,size,parts,device,holders,age", rows), *rest)


def _holders(region: RegionStatus) -> str:
    if region.HasField("expires_in"):
        return f"none; ends in {_duration(region.expires_in)}"
    return ", ".join(region.holders) or "none"


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(min(seconds, 1e9))))
