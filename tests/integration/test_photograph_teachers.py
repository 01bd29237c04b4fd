"""The bundled CIFAR teachers, whose labeled images are a download."""

import functools
import hashlib
import http.server
import io
import pickle
import tarfile
import threading
import zipfile

import numpy as np
import pytest
from torchvision.datasets import CIFAR10

import dafl_core
from dafl_core.config.bundled import BUNDLED_TEACHERS
from dafl_core.config.run_config import RunConfig
from dafl_core.models.inference import create_torch_predictor
from dafl_core.onnx_graphs.session import create_onnx_predictor
from dafl_core.reporting.i18n import Translator
from dafl_core.reporting.live_view import build_live_view
from dafl_core.storage.arrays import (
    Predictions,
    RealClassMeans,
    Samples,
    read_arrays,
    read_optional_arrays,
)
from dafl_core.storage.run import PHOTOGRAPH_RUNS, RECORDINGS_DIRECTORY, ModelFile
from dafl_core.teachers.loading import load_teacher
from tests.helpers.app_testing import PAGES, assert_no_exception, get_html, open_page
from tests.helpers.paths import SHARED_DIRECTORY
from tests.helpers.training import measure_accuracy


@pytest.fixture
def cifar_server(tmp_path, monkeypatch):
    """Serves torchvision an archive of 40 generated images, labeled by the teacher."""
    samples = read_arrays(PHOTOGRAPH_RUNS["cifar10"], Samples)
    batch = {"data": samples.images[:40].reshape(40, -1), "labels": samples.labels[:40].tolist()}
    names = {"label_names": list(BUNDLED_TEACHERS["cifar10"].metadata.class_names)}
    files = {"test_batch": pickle.dumps(batch), "batches.meta": pickle.dumps(names)}
    with tarfile.open(tmp_path / "archive.tar.gz", "w:gz") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(f"{CIFAR10.base_folder}/{name}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    hashes = {name: hashlib.md5(content).hexdigest() for name, content in files.items()}
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        attributes = {
            "url": f"http://127.0.0.1:{server.server_port}/archive.tar.gz",
            "tgz_md5": None,
            "train_list": [],
            "test_list": [["test_batch", hashes["test_batch"]]],
            "meta": CIFAR10.meta | {"md5": hashes["batches.meta"]},
        }
        for name, value in attributes.items():
            monkeypatch.setattr(CIFAR10, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield tmp_path / "archive.tar.gz"
        server.shutdown()


@pytest.mark.parametrize("name", PHOTOGRAPH_RUNS)
def test_recording_is_of_the_bundled_teacher_and_holds_no_real_image(name):
    run = PHOTOGRAPH_RUNS[name]
    teacher, metadata = load_teacher(RunConfig(teacher=name))
    assert BUNDLED_TEACHERS[name].weights_path.stat().st_size < 2e6
    assert metadata == run.metadata == BUNDLED_TEACHERS[name].metadata
    samples = read_arrays(run, Samples)
    predictions = create_torch_predictor(teacher)(samples.images[:32]).argmax(axis=1)
    assert (predictions == samples.labels[:32]).mean() > 0.9
    assert run.profile.eval_name is None
    assert not any(read_optional_arrays(run, kind) for kind in (Predictions, RealClassMeans))


@pytest.mark.skipif(not SHARED_DIRECTORY.is_dir(), reason="needs CIFAR-10 images in ../shared")
def test_cifar10_teacher_accuracy():
    with np.load(SHARED_DIRECTORY / "data/cifar10_test_1000.npz") as data:
        images, labels = data["images"].transpose(0, 3, 1, 2), data["labels"]
    assert measure_accuracy(load_teacher(RunConfig(teacher="cifar10"))[0], images, labels) > 0.89


@pytest.mark.parametrize("page_name", PAGES)
def test_page_shows_a_recording_offline(page_name):
    app = open_page(page_name, run=PHOTOGRAPH_RUNS["cifar100"].id)
    assert not app.warning and not app.error


def test_run_without_the_test_set_shows_an_estimate(store, monkeypatch):
    monkeypatch.setattr("dafl_core.pipeline.inputs._FINAL_SNAPSHOT_FLOPS", 0)
    (summary,) = dafl_core.sweep(teacher="cifar10", student="resnet20", recipe="noise", steps=2)
    run = store.open_run(summary.folder)
    assert summary.accuracy is None and summary.estimated_agreement_low <= 0.1
    assert "Estimated agreement" in build_live_view(run, None, Translator("en"))
    with pytest.raises(dafl_core.DaflError, match="Give labelled images"):
        dafl_core.experiment("losses", teacher="cifar10", steps=2)
    assert not store.downloads_directory.exists()


def test_page_offers_the_test_set_until_it_is_downloaded(cifar_server):
    def list_offers(app):
        return [button for button in app.button if button.key == "download_test_set"]

    assert not list_offers(open_page("distil"))
    app = open_page("distil", teacher="cifar10")
    archive = cifar_server.rename(cifar_server.with_name("missing"))
    assert_no_exception(list_offers(app)[0].click().run())
    assert "CIFAR10 could not be downloaded" in get_html(app)

    archive.rename(cifar_server)
    assert not list_offers(assert_no_exception(list_offers(app)[0].click().run()))
    settings = {"teacher": "cifar10", "student": "resnet20", "recipe": "noise", "steps": 1}
    (summary,) = dafl_core.sweep(**settings)
    assert (summary.eval_name, summary.eval_size) == ("CIFAR10 test", 40)
    assert summary.teacher_accuracy > 0.9


def test_directory_with_a_teachers_name_is_a_dataset(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "cifar10").mkdir()
    config = RunConfig(teacher="cifar10", eval="cifar10").with_absolute_paths()
    assert (config.teacher, config.eval) == ("cifar10", str(tmp_path / "cifar10"))


def test_recordings_are_small_and_export_the_files_that_they_omit(store, tmp_path):
    paths = [path for path in RECORDINGS_DIRECTORY.rglob("*") if path.is_file()]
    assert sum(path.stat().st_size for path in paths) < 12 * 2**20
    run = PHOTOGRAPH_RUNS["cifar10"]
    dafl_core.export(run.id, onnx=tmp_path / "student.onnx")
    samples = read_arrays(run, Samples)
    logits = create_onnx_predictor((tmp_path / "student.onnx").read_bytes())(samples.images)
    assert (logits.argmax(axis=1) == samples.labels).mean() > 0.9
    assert set(RECORDINGS_DIRECTORY.rglob("*.*")) == set(paths)
    assert (
        f"{run.id}/teacher.safetensors"
        in zipfile.ZipFile(io.BytesIO(run.create_archive())).namelist()
    )


def test_deploy_exports_a_recordings_graphs_only_on_request():
    run = PHOTOGRAPH_RUNS["cifar100"]
    app = open_page("deploy", run=run.id, lang="en")
    assert "Create the ONNX and PyTorch files" in [button.label for button in app.button]
    assert not run.has_model_file(ModelFile.STUDENT_ONNX)
