"""Every setting, declared once: its flag, variable, TOML key and line in the docs follow."""

import ipaddress
import os
import re
from collections.abc import Sequence
from itertools import permutations
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    IPvAnyNetwork,
    StringConstraints,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_settings import (
    BaseSettings,
    EnvSettingsSource,
    NoDecode,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
)

from gpuferry._shared.target import default_run_dir
from gpuferryd.config.values import (
    AnyCase,
    Directory,
    File,
    GpuAndNic,
    Mode,
    PartitionKey,
    Seconds,
    Size,
)

MIB, GIB = 1 << 20, 1 << 30
TransportName = Literal["local", "rdma", "tcp"]
TRANSPORTS: tuple[TransportName, ...] = get_args(TransportName)
DEFAULT_TENANT = "default"


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise ValueError(f"{address!r} is not HOST:PORT")
    return host.strip("[]"), int(port)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(address: str) -> bool:
    host = split_address(address)[0]
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _address(text: str) -> str:
    if text:
        split_address(text)
    return text


Address = Annotated[str, AfterValidator(_address)]


def _listed(value: object) -> object:
    if not isinstance(value, str):
        return value
    # The command line's parser hands a list over as JSON.
    return re.findall(r'[^\s,"\[\]]+', value)


def _count(default: int, description: str, least: int = 1, most: int | None = None) -> Any:
    return Field(default, ge=least, le=most, description=description)


def _limit(description: str) -> Any:
    return Field(None, ge=0, description=description)


def _no_switch_for_a_number(cls: type[BaseModel], value: object, info: ValidationInfo) -> object:
    if isinstance(value, bool) and cls.model_fields[info.field_name or ""].annotation is not bool:
        raise ValueError("it is no switch")
    return value


class TenantSettings(BaseModel, extra="forbid", frozen=True, allow_inf_nan=False):
    """One table under `tenants`. A budget that is left out does not limit the tenant."""

    run_dir: Directory | None = Field(
        None, description="Its sockets' directory. Not for `default`."
    )
    socket_mode: Mode | None = Field(None, description="If not the daemon's.")
    weight: float = Field(1, ge=0.001, le=1000, description="Its share of what is busy.")
    clients: int | None = _limit("Its attached clients.")
    regions: int | None = _limit("As `client_regions`, for all its clients together.")
    parts: int | None = _limit("Likewise.")
    mappings: int | None = _limit("Likewise.")
    mapped_bytes: Size | None = _limit("Likewise.")
    allocated_bytes: Size | None = _limit("Likewise.")
    descriptors: int | None = _limit("Likewise.")
    tokens: int | None = _limit("Likewise.")
    queued_bytes: Size | None = _limit("Likewise.")
    unread_bytes: Size | None = _limit("Likewise.")
    kept_bytes: Size | None = _limit("The memory of its kept regions.")

    _typed = field_validator("*", mode="before")(_no_switch_for_a_number)


TenantName = Annotated[str, StringConstraints(pattern="^[a-z0-9][a-z0-9_-]{0,62}$")]


class Settings(BaseSettings):
    """Move bytes between other processes' GPU and host memory."""

    model_config = SettingsConfigDict(
        env_prefix="GPUFERRY_",
        cli_prog_name="gpuferryd",
        cli_kebab_case=True,
        cli_implicit_flags=True,
        cli_hide_none_type=True,
        allow_inf_nan=False,
        frozen=True,
    )

    config: File | None = Field(
        None, description="A TOML file of settings. Flags win over variables, and both over it."
    )
    run_dir: Directory = Field(
        default_factory=default_run_dir,
        description="The directory for local.sock and grpc.sock. By default /run/gpuferry, "
        "or /tmp/gpuferry-UID for a user who cannot write there.",
    )
    socket_mode: Mode = Field("660", description="The sockets' permissions, in octal.")
    tenants: dict[TenantName, TenantSettings] = Field(
        {}, max_length=64, description="A table for each tenant; as a flag or variable, JSON."
    )
    metrics: Address = Field("", description="HOST:PORT for /metrics, /healthz and /readyz.")
    listen: Address = Field("", description="HOST:PORT for other daemons.")
    advertise: Address = Field(
        "", description="HOST:PORT at which they reach it, if not that of listen."
    )
    peers: Annotated[list[IPvAnyNetwork], NoDecode, BeforeValidator(_listed)] = Field(
        [], description="CIDR,... that it may dial. By default loopback, if it listens there."
    )
    transports: Annotated[
        list[Annotated[TransportName, AnyCase]], NoDecode, BeforeValidator(_listed)
    ] = Field(list(TRANSPORTS), description="Those that it may use.")
    require_gpus: bool = Field(False, description="Do not start if there is no usable GPU.")
    require_rdma: bool = Field(
        False,
        description="Do not start if there is no RDMA port, "
        "unless `transports` or `encrypt_payloads` rules RDMA out.",
    )
    api_listen: Address = Field("", description="HOST:PORT for gRPC clients over TCP.")
    tls_cert: File | None = Field(None, description="This daemon's certificate chain (PEM).")
    tls_key: File | None = Field(None, description="Its private key (PEM).")
    tls_ca: File | None = Field(None, description="The authorities that it trusts (PEM).")
    insecure: bool = Field(False, description="Allow TCP off loopback without mutual TLS.")
    encrypt_payloads: bool = Field(False, description="Encrypt payloads between nodes too.")
    peer_timeout: Seconds = Field(
        10, ge=0.1, le=3600, description="Seconds of silence after which a peer counts as gone."
    )
    owner_timeout: Seconds = Field(
        10, ge=0.1, description="The same for a client whose own thread has to copy its memory."
    )
    tcp_sockets: int = _count(8, "Payload sockets per link in each direction.", most=64)
    eager_bytes: Size = Field(
        8 * MIB,
        ge=32 << 10,
        le=8 * MIB,
        description="Over TCP, a transfer of up to this size travels with its request.",
    )
    drain_timeout: Seconds = Field(
        10, ge=0, description="Seconds that transfers get to finish after SIGTERM."
    )
    exit_with_stdin: bool = Field(False, description="Stop when standard input is closed.")
    log_level: Annotated[Literal["debug", "info", "warning", "error"], AnyCase] = Field(
        "info", description="With debug, every driver call is logged."
    )
    log_format: Annotated[Literal["auto", "text", "json"], AnyCase] = Field(
        "auto", description="auto is text on a terminal, and JSON otherwise."
    )

    rdma_devices: Annotated[list[str], NoDecode, BeforeValidator(_listed)] = Field(
        [], description="DEVICE or DEVICE:PORT,... to use. By default all."
    )
    rdma_gid_index: int | None = Field(
        None, ge=0, le=255, description="By default each port takes a routable RoCE v2 entry."
    )
    rdma_gpu_nics: Annotated[list[GpuAndNic], NoDecode, BeforeValidator(_listed)] = Field(
        [], description="GPU=DEVICE,...: each GPU's nearest NICs, where the PCIe tree is hidden."
    )
    rdma_traffic_class: int | None = Field(
        None,
        ge=0,
        le=255,
        description="For RoCE: the DSCP value times four. Else the port's.",
    )
    rdma_partition_key: PartitionKey | None = Field(
        None, description="For InfiniBand, such as 0x8001. By default the port's first."
    )
    rdma_service_level: int = _count(0, "For InfiniBand and Omni-Path.", 0, 15)
    rdma_ack_timeout: int = _count(
        16, "A queue pair fails after seven waits of 4.096 us times two to this power.", 8, 24
    )
    rdma_retry_seconds: Seconds = Field(
        5, ge=0.1, description="How long a failed rail or registration is left alone."
    )
    rdma_queue_pairs: int = _count(4, "Windows at once on a rail, in each direction.", most=16)
    rdma_queue_depth: int = _count(4096, "Work requests in a send queue.", 4, 16_384)
    rdma_window_bytes: Size = _count(
        256 * MIB, "The largest window. While tenants share a rail, an eighth of it.", 1 << 16, GIB
    )
    rdma_chunk_bytes: Size = _count(
        GIB, "Memory with no dma-buf is registered this much at a time.", 1 << 16, GIB
    )
    rdma_min_piece: Size = _count(
        16 << 10, "Pieces that are smaller on average are gathered, not posted one by one."
    )
    rdma_standing_bytes: Size = _count(
        128 * MIB, "Buffers for the first windows of all peers' prepared puts.", least=0
    )
    rdma_processing_hint: int | None = Field(
        None, ge=0, le=3, description="A PCIe TLP hint for dma-bufs. Needs rdma-core 60."
    )
    gpudirect_send: bool = Field(True, description="Let NICs read GPU memory.")
    gpudirect_receive: bool = Field(True, description="Let NICs write GPU memory.")
    gpudirect_distance: Annotated[Literal["pxb", "phb", "node", "sys"], AnyCase] = Field(
        "pxb", description="GPU memory is staged for a NIC that is farther than this."
    )
    dma_buf: bool = Field(True, description="Try dma-buf before peer-memory.")

    eager_contexts: bool = Field(False, description="Make every GPU's context at start-up.")
    mapping_cache: bool = Field(
        True, description="Share one mapping among regions in the same GPU allocation."
    )
    max_streams: int = _count(8, "Streams per GPU. One is kept for small copies.", least=2)
    max_events: int = _count(64, "Events per GPU.")
    max_poll: int = _count(16, "Event queries per stream in one pass of the loop.")
    spin_seconds: Seconds = Field(
        0.002, ge=0, le=1, description="How long the loop polls after work before it sleeps."
    )
    max_spin_seconds: Seconds = Field(
        0.05,
        ge=0,
        le=1,
        description="With over three cores, it polls through pauses in traffic of up to this long.",
    )
    host_threads: int = _count(
        0,
        "Threads that copy host memory, or read one checkpoint. 0: by the cores, up to 12 or 16.",
        least=0,
    )
    staging_bytes: Size = _count(
        512 * MIB, "Pinned host memory for staging, half for each direction.", least=32 * MIB
    )
    kernel_across_pcie: bool = Field(
        True, description="While a GPU is idle, let a kernel reach scattered host memory itself."
    )

    slow_seconds: Seconds = Field(
        1, gt=0, description="A transfer that takes longer is logged, and stays listed for longer."
    )
    listed_transfers: int = _count(
        1024,
        "Recent transfers that are listed, and as many refused, failed and slow ones.",
        0,
        16_384,
    )

    max_pieces: int = _count(2_097_152, "Listed pieces on either side of one transfer.")
    max_parts: int = _count(65_536, "Parts in one region.")
    max_message_bytes: Size = _count(128 * MIB, "The size of one request.", 4 * MIB, GIB)
    inbound_bytes: Size = _count(
        384 * MIB,
        "Requests over 256 KiB, from all senders, until checked. At least 3 x `max_message_bytes`.",
        least=16 * MIB,
    )
    message_timeout: Seconds = Field(
        60, ge=0.1, description="Seconds that a request over 256 KiB, or over gRPC, has to arrive."
    )
    max_notification_bytes: Size = _count(65_536, "The size of one notification.", most=MIB)
    max_unread: int = _count(65_536, "Unread notifications per token.")
    max_in_flight: int = _count(4096, "A client's running transfers; its next one waits.")
    max_links: int = _count(1024, "Links in each direction.")
    max_clients: int = _count(1024, "Attached clients.", most=4096)

    client_regions: int = _count(65_536, "A client's open regions.")
    client_parts: int = _count(1_048_576, "Parts in all of a client's regions.")
    client_mappings: int = _count(16_384, "Allocations mapped for a client.")
    client_mapped_bytes: Size = _count(4096 * GIB, "Memory mapped for a client.")
    client_allocated_bytes: Size = _count(
        16 * GIB, "Memory that the daemon allocates for a client."
    )
    client_descriptors: int = _count(16_384, "Descriptors that a client has deposited.")
    client_tokens: int = _count(262_144, "A client's live tokens.")
    client_calls: int = _count(16_384, "A client's calls that wait in the daemon.")
    client_queued_bytes: Size = _count(GIB, "Memory for a client's requests and plans.")
    client_unread_bytes: Size = _count(
        256 * MIB, "A client's unread notifications. One token may take a quarter."
    )

    _typed = field_validator("*", mode="before")(_no_switch_for_a_number)

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        # In `model_config`, some releases would apply this to flags too, and ignore `--listen=`.
        return init_settings, EnvSettingsSource(settings_cls, env_ignore_empty=True)

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        self._check_tenants()
        files = (self.tls_cert, self.tls_key, self.tls_ca)
        if any(files) and not all(files):
            raise ValueError("mutual TLS needs all of tls_cert, tls_key and tls_ca")
        if self.encrypt_payloads and not any(files):
            raise ValueError("encrypt_payloads needs tls_cert, tls_key and tls_ca")
        exposed = {
            "listen": self.listen and not is_loopback(self.listen),
            "api_listen": self.api_listen and not is_loopback(self.api_listen),
            "peers": any(not network.is_loopback for network in self.peers),
        }
        for name in exposed if not (any(files) or self.insecure) else ():
            if exposed[name]:
                raise ValueError(f"{name} is off loopback: set up mutual TLS, or pass --insecure")
        if self.advertise and not self.listen:
            raise ValueError("advertise needs listen")
        if self.listen and split_address(self.advertise or self.listen)[0] in ("0.0.0.0", "::"):
            raise ValueError("listen is on every interface, so advertise must name one")
        return self

    def _check_tenants(self) -> None:
        folders = {DEFAULT_TENANT: self.run_dir.resolve()}
        for name, tenant in self.tenants.items():
            if (tenant.run_dir is None) != (name == DEFAULT_TENANT):
                raise ValueError(f"tenants.{name}.run_dir: every tenant but the default needs one")
            folders[name] = (tenant.run_dir or self.run_dir).resolve()
        for (inner, path), (outer, around) in permutations(folders.items(), 2):
            if path.is_relative_to(around):
                raise ValueError(
                    f"the run_dir of tenant {inner} lies within that of {outer}, "
                    "whose clients could then pass for its own"
                )

    @property
    def allows_rdma(self) -> bool:
        return "rdma" in self.transports and not self.encrypt_payloads

    @property
    def payload_sockets(self) -> int:
        return self.tcp_sockets if "tcp" in self.transports else 0

    @property
    def dialable(self) -> Sequence[ipaddress.IPv4Network | ipaddress.IPv6Network]:
        if self.peers or not (self.listen and is_loopback(self.listen)):
            return [ipaddress.ip_network(network) for network in self.peers]
        return ipaddress.ip_network("127.0.0.0/8"), ipaddress.ip_network("::1/128")


def host_threads(settings: Settings) -> int:
    return settings.host_threads or min(12, len(os.sched_getaffinity(0)))
