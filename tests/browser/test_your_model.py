"""Your model in Chromium, with real workers."""

import shutil

import numpy as np
import pytest
import torch
from playwright.sync_api import expect
from safetensors.torch import load_file

from dafl_core.config.bundled import BUNDLED_TEACHERS
from dafl_core.storage.run import ModelFile
from tests.helpers import user_models
from tests.helpers.browser import (
    CHROMIUM_PATH,
    navigate_to_page,
    open_browser_page,
    serve_dashboard,
)
from tests.helpers.processes import wait_until

pytestmark = pytest.mark.skipif(not CHROMIUM_PATH, reason="needs chromium on PATH, or CHROMIUM")
expect.set_options(timeout=90_000)


@pytest.fixture
def page(store):
    flag = f"--arch={user_models.__file__}:SoftmaxOutput"
    with serve_dashboard(store.root_directory, flag) as base_url, open_browser_page() as page:
        page.goto(f"{base_url}/your_model?lang=ko")
        yield page
        for run in store.list_runs():
            run.request_stop()
        expect(page.get_by_test_id("stException")).to_have_count(0)


def get_textbox(page, label):
    return page.get_by_role("textbox", name=label, exact=True)


def click_button(page, name):
    page.get_by_role("button", name=name).click()


def upload_file(page, label, path):
    # By label and not by index, because the uploaders are mounted in any order.
    page.get_by_role("region", name=label).locator("input[type=file]").set_input_files(path)
    expect(page.get_by_text(f"올린 파일 {path.name}")).to_be_visible()


def test_uploaded_teacher_is_corrected_checked_and_distilled(page, store, tmp_path, mnist_subset):
    torch.save({"net": load_file(BUNDLED_TEACHERS["mnist"].weights_path)}, tmp_path / "teacher.pth")
    np.savez(tmp_path / "digits.npz", images=mnist_subset[0], labels=mnist_subset[1])
    upload_file(page, "가중치", tmp_path / "teacher.pth")
    upload_file(page, "레이블 이미지", tmp_path / "digits.npz")
    for label, value in {"입력 크기": "1,32,32", "표준편차": "0.3081", "평균": "gray"}.items():
        get_textbox(page, label).fill(value)
    click_button(page, "모델 확인")
    error = page.get_by_role("alert").filter(has_text="'gray'")
    expect(error).to_contain_text("“평균”")
    expect(error).not_to_contain_text("--mean")
    boxes = [get_textbox(page, "평균"), error, get_textbox(page, "표준편차")]
    tops = [element.bounding_box()["y"] for element in boxes]
    assert tops == sorted(tops)

    get_textbox(page, "평균").fill("0.1307")
    page.get_by_text("English").click()
    click_button(page, "Check the model")
    summary = page.get_by_role("status").filter(has_text="The teacher scores")
    expect(summary).to_contain_text("digits.npz (500 images)")
    assert store.list_runs() == []
    summary_text = summary.inner_text()
    page.get_by_role("button", name="Distil it").dblclick()
    page.wait_for_url("**/distil?*")
    (run,) = store.list_runs()
    assert f"The budget is {run.config.seconds:g} s" in summary_text
    wait_until(run.read_events)
    run.request_stop()
    wait_until(lambda: not run.status.state.is_active)

    shutil.rmtree(store.root_directory / "uploads")
    navigate_to_page(page, "Your model")
    expect(get_textbox(page, "Mean")).to_have_value("0.1307")
    with page.expect_download() as download_info:
        click_button(page, "Student (PyTorch)")
    assert download_info.value.path().read_bytes() == run.read_model_file(ModelFile.STUDENT_PT2)
    click_button(page, "Continue for")
    page.wait_for_url("**/distil?*")
    continued_run = store.list_runs()[0]
    wait_until(lambda: continued_run.has_started or not continued_run.status.state.is_active)
    assert (continued_run.parent_id, continued_run.status.message) == (run.id, "")
