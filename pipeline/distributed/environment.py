"""The environment variables that Ray reads on import. This module does not import Ray."""

import os
import secrets
import sys

# Despite its name, 0 also binds Ray to loopback on Linux, and skips its probe of 8.8.8.8.
_MULTI_NODE_VARIABLE = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"


def configure_ray_environment(*, joins_cluster: bool) -> None:
    """Disable Ray's usage statistics and, for a private Ray, restrict it to loopback.

    An entry point must call this before anything imports Ray.
    """
    if "ray" in sys.modules:
        raise RuntimeError("configure_ray_environment() must be called before Ray is imported")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    os.environ.setdefault("RAY_USAGE_STATS_REPORT_URL", "disabled")
    # Otherwise any call of Ray's API without a connection would start a Ray with default settings.
    os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"
    # Under `uv run`, Ray would copy the whole working directory, including the user's images.
    os.environ["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = "0"
    # Ray's processes would send their loopback traffic to `http_proxy`.
    exempt_hosts = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    if exempt_hosts != "*":
        hosts = ",".join(filter(None, [exempt_hosts, "127.0.0.1", "localhost", "::1"]))
        os.environ.update(no_proxy=hosts, NO_PROXY=hosts, no_grpc_proxy=hosts)
    if not joins_cluster:
        os.environ[_MULTI_NODE_VARIABLE] = "0"
        # With a token for this process, Ray neither reads nor writes the user's token file.
        os.environ["RAY_AUTH_MODE"] = "token"
        os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
    # The Optuna study records the trials and the command handles SIGINT, so Tune does neither.
    os.environ["TUNE_DISABLE_AUTO_CALLBACK_LOGGERS"] = "1"
    os.environ["TUNE_GLOBAL_CHECKPOINT_S"] = "1000000"
    os.environ["TUNE_DISABLE_SIGINT_HANDLER"] = "1"
    # A trial has no score when it starts, or when it fails before its first validation.
    os.environ["TUNE_DISABLE_STRICT_METRIC_CHECKING"] = "1"


def check_loopback_only() -> None:
    """Raise RuntimeError if a private Ray would listen on every network interface."""
    if os.environ.get(_MULTI_NODE_VARIABLE) != "0":
        raise RuntimeError("call configure_ray_environment(joins_cluster=False) first")
