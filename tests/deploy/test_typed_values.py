"""Values with units, and numbers as Helm writes them, reach the daemon."""

from tests.deploy import chart
from tests.deploy.test_chart import daemon_settings


def test_settings_and_tenants_take_values_as_people_type_them(tmp_path):
    typed = {"staging_bytes": "512Mi", "peer_timeout": "30s", "log_level": "DEBUG"}
    tenants = {"a": {"kept_bytes": "1GB", "socket_mode": 640}}
    objects = chart.render({"settings": {**typed, "socket_mode": 666}, "tenants": tenants})
    settings = daemon_settings(objects, tmp_path)
    assert [getattr(settings, name) for name in typed] == [512 << 20, 30, "debug"]
    assert settings.socket_mode == "666"
    assert (settings.tenants["a"].kept_bytes, settings.tenants["a"].socket_mode) == (10**9, "640")
