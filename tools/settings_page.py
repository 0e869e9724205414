"""Print docs/settings.md from the settings' declarations."""

from gpuferryd.config.settings import Settings, TenantSettings

INTRODUCTION = """\
# Settings

Each setting of `gpuferryd` is a flag (`--max-streams 4`), a variable (`GPUFERRY_MAX_STREAMS=4`),
a key in the TOML file (`max_streams = 4`) and a keyword of `gpuferry.embedded`. A switch is turned
off with `--no-NAME`. A bad value or an unknown name stops the start with status 2.

Past a `max_` limit or a `client_` budget, a call fails with `LimitExceeded` and names the setting.

| Setting | Default | Meaning |
|---|---|---|"""

TENANTS = """
## Tenants

Each is a table `[tenants.NAME]`; see [sharing a node](operations.md#sharing-a-node).

| Setting | Default | Meaning |
|---|---|---|"""


def shown(default: object) -> str:
    if isinstance(default, bool):
        return "on" if default else "off"
    if isinstance(default, list):
        default = ",".join(default)
    if isinstance(default, int):
        return f"{default:,}"
    return f"`{default}`" if default else "none"


def main() -> None:
    for heading, model in (INTRODUCTION, Settings), (TENANTS, TenantSettings):
        print(heading)
        for name, field in model.model_fields.items():
            print(f"| `{name}` | {shown(field.default)} | {field.description} |")


if __name__ == "__main__":
    main()
