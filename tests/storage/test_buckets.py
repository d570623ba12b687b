"""Checkpoints in a bucket, when all goes well, and what a wrong setup says."""

import multiprocessing
import os
import shutil
import sys
import time
import traceback
from datetime import timedelta
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

import fmesh
import fmesh.dcp
from fmesh import CheckpointError, CheckpointNotFound, Keep, Series, load, make_mesh, restore, restore_into, save
from fmesh._cli import main

import s3
from compare import assert_same
from harness import alone, bound_run, free_port, grid, message_of, put, run, run_python, same_on_all
from other_tools import download, keys_under, upload
from pretrained import write_folder
from runs import make_run
from stored import FIXTURES, plain


@pytest.mark.slow
def test_a_run_lives_in_a_bucket(url, port):
    series = Series(url, keep=Keep(last=2))

    def first(backend):
        state, go = make_run(backend, (2, 1))
        assert series.latest(backend) is None
        for step in (1, 2, 3, 3):
            go(step)
            series.save_async(step, state, backend, metrics={"loss": 1 / step})
        assert [each.step for each in series.list(backend)] == [2, 3]
        series.save(9, state, backend)
        series.save(4, state, backend, rewind=True)
        return go(5)

    def second(backend):
        state, go = make_run(backend, (3, 1), seed=1, device="meta")
        restore_into(series.latest(backend).path, state, backend)
        return go(5)

    expected = bound_run(2, first)[0]
    torch.testing.assert_close(bound_run(3, second)[0], expected)
    assert sorted(key.split("/")[0] for key in keys_under(port, url)) == ["step-3"] * 3 + ["step-4"] * 3


@pytest.mark.slow
def test_a_background_save_that_outlives_the_script_still_prunes(url, port):
    script = f"""
import fmesh, torch
series = fmesh.Series({url!r}, keep=fmesh.Keep(last=1))
series.save(1, torch.ones(2))
series.save_async(2, torch.ones(2))
"""
    assert "could not prune" not in run_python("-c", script)
    assert {key.split("/")[0] for key in keys_under(port, url)} == {"step-2"}


def test_every_local_call_and_command_takes_a_url(url, port, tmp_path, capfd):
    def job():
        save(Path(url) / "step-1", {"model": {"w": grid(3, 2)}, "values": plain()["values"]})
        path = f"{url.replace('s3:', 's3a:').replace('gs:', 'gcs:')}//step-1/"
        assert_same(load(path)["values"], plain()["values"])
        assert fmesh.metadata(path)["model"]["w"].shape == (3, 2) and fmesh.verify(path) is None
        assert "already holds" in message_of(CheckpointError, save, path, 1)
        dcp.load(
            found := {"model": {"w": torch.zeros(3, 2)}}, storage_reader=fmesh.dcp.StorageReader(path), no_dist=True
        )
        assert found["model"]["w"].equal(grid(3, 2))
        fmesh.export(path, f"{url}/out/w.safetensors", key="model")
        for size in (1, 99):
            fmesh.export_pretrained(load(path, lazy=True)["model"] | {"b": grid(1)}, f"{url}/hf", max_shard_size=size)
            assert_same(dict(sorted(load(f"{url}/hf").items())), {"b": grid(1), "w": grid(3, 2)})
        commands = [["list", url], ["inspect", path], ["verify", f"{url}/out/w.safetensors"]]
        assert list(map(main, commands)) == [0, 0, 0]
        assert "contains the checkpoints step-1" in message_of(CheckpointNotFound, load, url)
        fmesh.delete(path)
        text = message_of(CheckpointNotFound, load, path)
        # SeaweedFS lists a folder for a while after its last file has gone.
        assert text.endswith("does not exist.") or ("WEED" in os.environ and text.endswith("an empty directory."))

    alone(job)
    assert keys_under(port, url) == ["hf/model.safetensors", "out/w.safetensors"]
    assert safetensors.torch.load_file(download(port, url, tmp_path) / "out" / "w.safetensors")["w"].equal(grid(3, 2))


def test_what_ordinary_tools_copy_opens_in_both_places(url, port, tmp_path):
    url += "/lr=1e-3 [50%] é"
    shutil.copytree(FIXTURES / "version-1" / "checkpoint", tmp_path / "up" / "old")
    dcp.save({"w": grid(4)}, checkpoint_id=tmp_path / "up" / "torchs", no_dist=True)
    write_folder(tmp_path / "up" / "hf", {"w": grid(4)}, {"b": grid(1)})
    upload(port, tmp_path / "up", url)

    def job(backend):
        assert_same(load(f"{url}/old")["plain"], plain())
        assert all(restore(f"{url}/{name}", backend)["w"].equal(grid(4)) for name in ("torchs", "hf"))
        save(f"{url}/old", put(grid(5, 2), make_mesh((2,), ("x",)), backend, "x"), backend, overwrite=True)

    bound_run(2, job)
    assert (
        load(download(port, f"{url}/old", tmp_path / "down")).equal(grid(5, 2))
        and len(keys_under(port, f"{url}/old")) == 3
    )


def test_a_restore_makes_few_requests_and_one_rank_fetches_the_manifest(url, port, tmp_path):
    def state(backend, scale):
        mesh = make_mesh((4,), ("x",))
        shapes = [(1000, 1000)] * 20 + [(8, 8)] * 100
        return [
            fmesh.LocalShard(
                torch.full((r // 4, c), scale * (n + backend.rank + 1.0)),
                fmesh.NamedSharding(mesh, fmesh.P("x")),
                (r, c),
                backend.rank,
            )
            for n, (r, c) in enumerate(shapes)
        ]

    def read(backend):
        restore_into(url, found := state(backend, 0), backend)
        assert all(ours.data.equal(theirs.data) for ours, theirs in zip(found, state(backend, 1), strict=True))

    bound_run(4, lambda backend: save(url, state(backend, 1), backend))
    with s3.Proxy(port, tmp_path / "log") as proxy:
        bound_run(4, read)
    log = proxy.take_log()
    assert [method for method, path, _, _ in log if "manifest" in path].count("GET") == 1
    assert len(log) <= 24 and 80e6 < sum(size for *_, size in log) < 80e6 * 1.01


@pytest.mark.slow
def test_an_upload_streams_in_bounded_memory(url):
    def peak():
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) << 10

    def job():
        save(f"{url}/first", grid(2))
        tensor = torch.ones(75_000_000)
        Path("/proc/self/clear_refs").write_text("5")
        before = peak()
        save(url, tensor)
        return peak() - before

    if not Path("/proc/self/clear_refs").exists():
        pytest.skip("reads peak memory in /proc")
    assert alone(job) < 150e6


def failures(url):
    """Of a save, a restore and `latest`. Had a rank not given up in time, the text would be a timeout's."""

    def job(rank):
        texts = []
        with fmesh.Backend("cpu", timeout=timedelta(seconds=3)) as backend:
            for call in (
                lambda: save(url, 1, backend),
                lambda: restore(url, backend),
                lambda: Series(url).latest(backend),
            ):
                with pytest.raises(CheckpointError) as caught:
                    call()
                shown = "".join(traceback.format_exception(caught.value))
                assert type(caught.value) is CheckpointError and s3.KEY not in shown and s3.SECRET not in shown
                texts.append(str(caught.value))
        return texts

    texts = same_on_all(run(2, job))
    assert max(map(len, texts)) < 300
    return texts


@pytest.mark.slow
@pytest.mark.store("s3")
def test_a_missing_bucket_a_wrong_key_and_a_dead_server_are_short_errors_on_every_rank(
    url, port, tmp_path, monkeypatch
):
    denial = 403, f"<Error><Code>InvalidAccessKeyId</Code><AWSAccessKeyId>{s3.KEY}</AWSAccessKeyId></Error>"
    for answer, text in [
        (denial, "access is denied"),
        ((404, "<Error><Code>NoSuchBucket</Code></Error>"), "bucket does not exist"),
    ]:
        with s3.Proxy(port, tmp_path / "log", lambda number, request, answer=answer: answer):
            assert all(text in each for each in failures(url))
    assert "bucket does not exist" in alone(
        lambda: message_of(CheckpointError, Series("s3://no-such-bucket/run").latest)
    )
    with s3.Proxy(port, tmp_path / "log", lambda number, request: time.sleep(99)):
        assert all("does not answer" in each for each in failures(url))
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_port()}")
    assert all("cannot be reached" in each for each in failures(url))


@pytest.mark.store("s3")
def test_a_profile_gives_the_keys_the_region_and_the_endpoint(url, port, tmp_path, monkeypatch):
    def job():
        save(url, grid(2))
        return load(url)

    def signed(number, request):
        return (
            None
            if f"Credential={s3.KEY}/" in request.headers["Authorization"]
            and "/eu-west-3/" in request.headers["Authorization"]
            else (403, "")
        )

    with s3.Proxy(port, tmp_path / "log", signed) as proxy, monkeypatch.context() as patch:
        (tmp_path / "config").write_text(
            f"[profile team]\nregion = eu-west-3\nendpoint_url = http://127.0.0.1:{proxy.port}\n"
            f"aws_access_key_id = {s3.KEY}\naws_secret_access_key = {s3.SECRET}\n"
        )
        for name in ("AWS_ENDPOINT_URL", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_REGION"):
            patch.delenv(name)
        patch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
        patch.setenv("AWS_PROFILE", "team")
        assert alone(job).equal(grid(2))
        patch.setenv("AWS_PROFILE", "tema")
        assert "(tema) could not be found" in alone(lambda: message_of(CheckpointError, load, url))
    stored = b"".join(file.read_bytes() for file in download(port, url, tmp_path / "copy").rglob("*.*"))
    assert proxy.take_log() and s3.KEY.encode() not in stored and s3.SECRET.encode() not in stored


def test_urls_that_cannot_work_say_why(url):
    def job():
        sys.modules["obstore.store"] = None
        return [
            message_of(CheckpointError, load, each) for each in (url, "s3://id:hunter2@bucket/run", "s3://", "hf://a/b")
        ]

    texts = alone(job)
    assert "fmesh[cloud]" in texts[0] and "AWS_ACCESS_KEY_ID" in texts[1] and "hunter2" not in texts[1]
    assert "the name of a bucket" in texts[2] and "starts with hf://" in texts[3]


def test_a_forked_child_gets_an_error_and_the_parent_goes_on(url):
    def job():
        save(url, grid(2))
        lazy = load(url, lazy=True)
        receiver, sender = multiprocessing.Pipe()
        child = multiprocessing.get_context("fork").Process(
            target=lambda: sender.send([message_of(CheckpointError, load, each) for each in (url, lazy)])
        )
        child.start()
        texts = receiver.recv() if receiver.poll(20) else None
        child.kill()
        return texts, load(url)

    texts, found = alone(job)
    assert all("a forked child" in text for text in texts) and found.equal(grid(2))


@pytest.mark.parametrize(
    "path",
    ["'s3://b/x'", "/home/s3:/b/x", "s3:b/x", "s3//b/x", "simplecache::s3://b/x", "s3://b/x?X-Amz-Signature=abc"],
)
def test_a_mangled_url_is_refused_and_not_repeated(path, url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = alone(lambda: message_of(fmesh.CheckpointError, fmesh.save, path, 1))
    assert "URL" in text and "abc" not in text and not os.listdir(tmp_path)


@pytest.mark.store("s3")
def test_white_space_around_a_url_or_a_variable_is_dropped(url, monkeypatch):
    for name in ("AWS_ENDPOINT_URL", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, os.environ[name] + "\n")
    assert alone(lambda: fmesh.save(f" {url}\n", 1) or fmesh.load(url)) == 1
    monkeypatch.setenv("AWS_ENDPOINT_URL", os.environ["AWS_ENDPOINT_URL"].removeprefix("http://"))
    assert "must start with https://" in alone(lambda: message_of(fmesh.CheckpointError, fmesh.load, url))


def test_export_refuses_a_folder_in_a_bucket(url):
    alone(lambda: fmesh.save(url, {"w": grid(2)}))
    for out in (url, f"{url}-new/", url.rpartition("/")[0]):
        assert "is a folder" in alone(lambda out=out: message_of(fmesh.CheckpointError, fmesh.export, url, out))
