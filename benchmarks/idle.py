"""What a daemon costs while it has nothing to do."""

import time
import urllib.request

from prometheus_client.parser import text_string_to_metric_families

import gpuferry

SECONDS = 5


def usage(daemon: gpuferry.Embedded) -> tuple[float, float]:
    with urllib.request.urlopen(daemon.metrics_url) as page:
        families = text_string_to_metric_families(page.read().decode())
    values = {sample.name: sample.value for family in families for sample in family.samples}
    return (
        values["gpuferry_process_cpu_seconds_total"],
        values["gpuferry_process_resident_memory_bytes"],
    )


def show(label: str, daemon: gpuferry.Embedded) -> None:
    before, _ = usage(daemon)
    time.sleep(SECONDS)
    after, resident = usage(daemon)
    print(f"{label}: {(after - before) / SECONDS:.1%} of a core, {resident / 1e6:.0f} MB resident")


def main() -> None:
    with gpuferry.embedded() as daemon, daemon.connect() as ferry:
        show("with a client attached", daemon)
        if ferry.status().gpus:
            region = ferry.allocate((4, 1 << 20), device="cuda:0")
            ferry.put(region[[1, 0]], region[2:]).wait()
            show("after a transfer on a GPU", daemon)


if __name__ == "__main__":
    main()
