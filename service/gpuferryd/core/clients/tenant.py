"""The tenants that clients are counted under."""

from gpuferryd.config.settings import DEFAULT_TENANT, Settings, TenantSettings
from gpuferryd.core.transfers.counters import Counters
from gpuferryd.core.transfers.pools import FairShare
from gpuferryd.runtime.budgets import Budget, Budgets


class Tenant(FairShare):
    """A team's weight, budgets and counters. It lasts as long as the daemon.

    A client belongs to the tenant whose socket it came through.
    """

    def __init__(self, name: str, own: TenantSettings, settings: Settings) -> None:
        super().__init__(own.weight)
        self.name, self.run_dir = name, own.run_dir or settings.run_dir
        #: What other nodes are told that its transfers belong to.
        self.remote_name = "" if name == DEFAULT_TENANT else name
        self.socket_mode = int(own.socket_mode or settings.socket_mode, 8)
        limits = own.model_dump(exclude={"run_dir", "weight", "socket_mode"}, exclude_none=True)
        #: For all its clients together. It has only those that are set.
        self.budgets = {key: Budget(f"tenants.{name}.{key}", most) for key, most in limits.items()}
        #: Its names count as one more client.
        self.kept_budgets = Budgets(settings, self.budgets)
        #: Of its own transfers, and of those that tenants of its name on other nodes have started.
        self.counters, self.served = Counters(), Counters()

    def sees(self, other: "Tenant") -> bool:
        return self is other or self.name == DEFAULT_TENANT


def configured(settings: Settings) -> dict[str, Tenant]:
    given = {DEFAULT_TENANT: TenantSettings.model_validate({}), **settings.tenants}
    return {name: Tenant(name, own, settings) for name, own in given.items()}
