"""A Ray cluster of this process's own, which listens on loopback and contacts nothing else."""

import contextlib
import gc
import os
import secrets
import tempfile
from unittest import mock

ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name, this holds on Linux too. Without it, Ray takes the address from which
    # 8.8.8.8 would be reached, even when it is given 127.0.0.1, and listens on every interface.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),  # or Ray leaves one in the home folder
    "RAY_worker_niceness": "0",  # at Ray's 15, other work on the machine starves the actors for minutes
}


@contextlib.contextmanager
def local_cluster(cpus):
    import ray
    from ray._private import ray_constants
    from ray._private.node import Node

    with (
        mock.patch.dict(os.environ, ENVIRONMENT),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),  # read at import
        # With the dashboard and usage statistics both off, this process would still start, and ask
        # the metadata addresses of three clouds which one it is on. Ray has no option against that.
        mock.patch.object(Node, "start_api_server"),
        mock.patch.object(Node, "start_monitor"),  # these two are only slow to start
        mock.patch.object(Node, "start_log_monitor"),
        tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as folder,
    ):
        ray.init(
            address="local",  # never one that is already running
            num_cpus=cpus,
            num_gpus=0,
            resources={"TPU": 0},  # a TPU's type comes from a metadata address too
            include_dashboard=False,
            object_store_memory=100 * 2**20,
            log_to_driver=False,
            _temp_dir=folder,
        )
        try:
            ray.data.DataContext.get_current().enable_progress_bars = False
            yield
        finally:
            ray.shutdown()
            gc.collect()  # Ray leaves files open, whose warnings would fail a later test
