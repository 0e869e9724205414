from tests.restarts.conftest import far_node, how, node  # noqa: F401
