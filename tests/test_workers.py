"""Workers as local processes, and on a real Ray cluster that is bound to the loopback address."""

import logging
import os
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pandas as pd
import psutil
import pytest
import torch
from test_corruptions import THOUSAND, released
from toys import Wrapped, brief, convnet, labelled, linear, run

from brittle import BrittleError
from brittle.runner.processes import ProcessPool

DATA = labelled(convnet(), 12)
UV_SWITCH = "RAY_ENABLE_UV_RUN_RUNTIME_ENV"
LOOPBACK = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


@pytest.fixture(scope="module")
def cluster():
    """The address of a cluster that contacts nothing else, for which Ray has no public option.

    Even with its dashboard and usage statistics off, Ray starts a process that asks cloud
    providers' metadata addresses where it is running.
    """
    from brittle.runner.cluster import ray

    with (
        mock.patch.dict(os.environ, LOOPBACK),
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        mock.patch("ray._private.node.Node.start_api_server"),
    ):
        ray.init(
            "local", num_cpus=2, num_gpus=0, include_dashboard=False, logging_level=logging.ERROR
        )
    try:
        assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
        assert "dashboard" not in ray._private.worker._global_node.all_processes
        yield ray.get_runtime_context().gcs_address
    finally:
        ray.shutdown()


@pytest.fixture(params=["processes", pytest.param("ray", marks=pytest.mark.slow)])
def where(request):
    return {"cluster": request.getfixturevalue("cluster")} if request.param == "ray" else {}


def python(script, **environment):
    """Start a script in a process group of its own, as a shell does in the foreground."""
    Path("script.py").write_text(script)
    path = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    inherited = {name: value for name, value in os.environ.items() if name != UV_SWITCH}
    return subprocess.Popen(
        [sys.executable, "script.py"],
        env=inherited | LOOPBACK | {"PYTHONPATH": path} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


@pytest.mark.slow
def test_workers_need_no_file_of_the_models(colours, command, where):
    code = Path("colour.py").read_text() + "\nimport os\nos.rename(__file__, 'gone')\n"
    Path("colour.py").write_text(code)
    flags = ["--workers", 1, *(f"--cluster={address}" for address in where.values())]
    assert command("compare", *colours, "--study", "fgsm", *flags)[0] == 0
    assert len(pd.read_parquet("run/records")) == 18 * 6


@pytest.mark.slow
def test_every_kind_of_work_gives_a_single_processs_records(monkeypatch, where):
    monkeypatch.setattr("brittle.runner.preflight.models.TRIAL_IMAGES", 5)
    settings = brief("ddn") | brief("boundary") | {"universal.batches": 7, "boundary.queries": 60}
    given = {
        "models": {"a": convnet(), "b": Wrapped(convnet(), lambda net, x: 2 * net(x))},
        "data": DATA,
        "studies": "default,ddn,boundary,transfer,universal,corruptions,frequency",
        "settings": settings | {"corruptions.names": "fog,snow", "strong.effort": 0.01},
        "batch_size": 1,  # so that not even rounding differs
    }
    pd.testing.assert_frame_equal(run(**given, **where, workers=2).records, run(**given).records)


def test_a_killed_workers_task_is_run_again(tmp_path, where):
    driver, tombstone, steps = os.getpid(), tmp_path / "killed", []

    def forward(net, images):
        steps.append(len(images))  # each worker has its own copy of this list
        if os.getpid() != driver and len(steps) > 60 and not tombstone.exists():
            tombstone.touch()
            os.kill(os.getpid(), 9)
        return net(images)

    given = {"models": Wrapped(convnet(), forward), "data": DATA, "batch_size": 1}
    records = run(**given, **where, workers=2, out="run").records
    assert tombstone.exists()
    pd.testing.assert_frame_equal(records, run(**given).records)


@pytest.mark.slow
def test_a_task_that_kills_every_worker_is_given_up(tmp_path, monkeypatch):
    monkeypatch.setattr("brittle.runner.dispatch.ATTEMPTS", 2)
    driver = os.getpid()

    def forward(net, images):
        if os.getpid() != driver:
            (tmp_path / f"{os.getpid()}.killed").touch()
            os.kill(os.getpid(), 9)
        return net(images)

    with pytest.raises(BrittleError, match="A worker was lost 2 times in"):
        run(Wrapped(linear(), forward), labelled(linear(), 6), "fgsm", workers=1)
    assert len(list(tmp_path.glob("*.killed"))) == 2


def test_a_workers_error_reaches_the_user_and_the_run_resumes(where):
    driver = os.getpid()

    def forward(net, images):
        assert os.getpid() == driver or not torch.is_grad_enabled(), "not here"
        return net(images)

    given = {"models": Wrapped(linear(), forward), "data": labelled(linear(), 6)}
    with pytest.raises(BrittleError, match=r"^Wrapped failed on a batch.*not here"):
        run(**given, **where, workers=1, out="run")
    assert run(**given, out="run").records.equals(run(**given).records)


UNGUARDED = """
import os, sys, threading
sys.modules["ray"] = None  # as if it weren't installed
from toys import Wrapped, labelled, linear, run

driver = os.getpid()

def forward(net, images):
    if os.getpid() != driver:
        print(os.getpid(), flush=True)
        threading.Event().wait()
    return net(images)

try:
    run(Wrapped(linear(), forward), labelled(linear(), 6), "fgsm", workers=1)
except KeyboardInterrupt:
    pass
"""


@pytest.mark.parametrize(
    ("send", "number"),
    [(os.killpg, signal.SIGINT), pytest.param(os.kill, signal.SIGKILL, marks=pytest.mark.slow)],
)
def test_a_plain_scripts_worker_opens_no_socket_and_ends_with_it(send, number):
    with python(UNGUARDED) as driver:
        worker = psutil.Process(int(driver.stdout.readline()))
        sockets = worker.net_connections("inet") + worker.parent().net_connections("inet")
        send(driver.pid, number)
        # The pipes close only when every process that inherited them has ended.
        _, errors = driver.communicate(timeout=300)
    assert not sockets
    assert "Traceback" not in errors


def test_a_worker_that_is_lost_while_idle_fails_its_next_call_as_a_loss():
    pool = ProcessPool(1, "cpu")
    pool.start(0)
    pool.executors[0].submit(os._exit, 1).exception()
    assert pool.is_loss(pool.call(0, "describe").exception())
    pool.close()


@pytest.mark.parametrize(
    ("visible", "device", "cards"),
    [("", None, ["0", "1"]), ("5, GPU-a", None, ["5", "GPU-a"]), ("0,1", "cpu", ["", ""])],
)
def test_each_worker_sees_one_of_the_drivers_cards(monkeypatch, visible, device, cards):
    monkeypatch.setattr("brittle.runner.processes.usable_gpus", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    pool, seen = ProcessPool(2, device), []
    for worker in range(2):
        pool.start(worker)
        seen.append(pool.executors[worker].submit(os.getenv, "CUDA_VISIBLE_DEVICES").result())
    pool.close()
    assert seen == cards
    with pytest.raises(BrittleError, match="2 GPUs, too few for 3 workers"):
        ProcessPool(3, None)


@pytest.mark.parametrize("address", ["local", "auto"])
def test_ray_is_never_asked_to_start_a_cluster(monkeypatch, address):
    from brittle.runner.cluster import ray

    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.setattr(ray, "init", init := mock.Mock(side_effect=ConnectionError))
    monkeypatch.setenv("RAY_ADDRESS", "local")
    with pytest.raises(BrittleError, match="names no running cluster"):
        run(linear(), labelled(linear(), 6), cluster=address)
    init.assert_not_called()


UNDER_UV = """
{first}
from brittle.runner.cluster import RayPool, ray

def init(*_, **options):
    sends = ray._private.ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV or "runtime_env" in options
    raise SystemExit(f"It sends the folder: {{sends}}")

ray.init = init
RayPool("127.0.0.1:1", None, None)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "outcome"), [("", "It sends the folder: False"), ("import ray", f"{UV_SWITCH}=0 in")]
)
def test_uv_run_sends_no_working_directory(first, outcome):
    _, errors = python(UNDER_UV.format(first=first), UV="uv").communicate()
    assert outcome in errors.splitlines()[-1]


@pytest.mark.slow
def test_the_driver_reads_imagenet_c_for_a_cluster_given_by_its_address(cluster):
    data = released("c", lambda _, severity: severity // 2, names=["fog"])  # a relative path
    driver = python(
        "from test_corruptions import *\n"
        f"run(THOUSAND, 'c', 'corruptions', cluster={cluster!r}).records.to_pickle('records')\n"
        "import ray\n"
        "assert not ray.is_initialized()"
    )
    _, errors = driver.communicate()
    assert driver.returncode == 0, errors
    pd.testing.assert_frame_equal(
        pd.read_pickle("records"), run(THOUSAND, data, "corruptions").records
    )


@pytest.mark.slow
def test_a_cluster_refuses_more_workers_than_it_has_cores(cluster):
    with pytest.raises(BrittleError, match="2 cores, too few for 3 workers"):
        run(linear(), labelled(linear(), 6), cluster=cluster, workers=3)
