"""Print docs/settings.md from the settings' declarations."""

from pydantic import ByteSize
from pydantic_core import PydanticUndefined

from gpuferryd.config.settings import Settings, TenantSettings

INTRODUCTION = """\
# Settings

Each setting of `gpuferryd` is a flag (`--max-streams 4`), a variable (`GPUFERRY_MAX_STREAMS=4`),
a key in the TOML file (`max_streams = 4`) and a keyword of `gpuferry.embedded`. A switch is turned
off with `--no-NAME`. A bad value or an unknown name stops the start with status 2.

Past a `max_` limit or a `client_` budget, a call fails with `LimitExceeded` and names the setting.

## Writing values

| Kind | Examples |
|---|---|
| Sizes | `4096`; `256MiB` or `256Mi` in powers of 1,024; `1.5GB` or `1.5G` in powers of 1,000 |
| Times in seconds | `10`, `10s`, `500ms`, `50us`, `2m`, `1h` |
| Choices and units | In any letter case: `INFO`, `TCP`, `1gib` |
| Paths | `~` is the home directory. A control character is refused |
| `socket_mode` | `660` or `"0660"`. The number `0o660`, or YAML's `0660`, is refused |

In TOML, a value with a unit needs quotes: `staging_bytes = "256MiB"`.

An empty variable counts as unset. But for `listen`, `advertise`, `api_listen`, `metrics`, `peers`
and `rdma_devices`, an empty variable or flag also overrides the file with the default:
`GPUFERRY_LISTEN=` or `--listen=` closes a port that the file opens.

A variable that resembles a setting, such as `GPUFERRY_LISTN`, stops the start. Any other, such as
`GPUFERRY_VERSION` or those that Kubernetes sets for a service, is ignored with a warning.

## The daemon

| Setting | Default | Meaning |
|---|---|---|"""

TENANTS = """
## Tenants

Each is a table `[tenants.NAME]`; see [sharing a node](operations.md#sharing-a-node).

| Setting | Default | Meaning |
|---|---|---|"""


def shown(name: str, default: object) -> str:
    if default is PydanticUndefined:
        return "[it depends](deploying.md#the-run-directory)"
    if isinstance(default, bool):
        return "on" if default else "off"
    if isinstance(default, list):
        default = ",".join(default)
    if isinstance(default, int) and name.endswith(("_bytes", "_piece")):
        return ByteSize(default).human_readable().replace(".0", "")
    if isinstance(default, int):
        return f"{default:,}"
    return f"`{default}`" if default else "none"


def main() -> None:
    for heading, model in (INTRODUCTION, Settings), (TENANTS, TenantSettings):
        print(heading)
        for name, field in model.model_fields.items():
            print(f"| `{name}` | {shown(name, field.default)} | {field.description} |")


if __name__ == "__main__":
    main()
