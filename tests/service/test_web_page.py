"""The web page and the report, in a browser."""

import base64
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from selenium.webdriver import ActionChains, Keys
from synthetic import write_store

import embedstore
from helpers.audio import encode_wav, make_voice, write_audio
from helpers.browser import DESKTOP_VIEWPORT, PHONE_VIEWPORT, launch_chromium
from helpers.files import write_file
from helpers.polling import wait_until
from helpers.service import TOKEN, serve_store

pytestmark = pytest.mark.real_figures

MARKUP_LABEL = "<img src=x onerror=document.title=1>"
DROP_FILE_SCRIPT = """
const [dropZone, base64] = arguments;
const bytes = Uint8Array.from(atob(base64), (character) => character.charCodeAt());
const dataTransfer = new DataTransfer();
dataTransfer.items.add(new File([bytes], "dropped.wav"));
dropZone.dispatchEvent(new DragEvent("drop", { dataTransfer }));
"""
TRACK_MICROPHONES_SCRIPT = """
const devices = navigator.mediaDevices;
const getUserMedia = devices.getUserMedia.bind(devices);
window.microphones = [];
devices.getUserMedia = async (constraints) => {
  microphones.push(await getUserMedia(constraints));
  return microphones.at(-1);
};
"""
# For each figure: its own bounding box, and then that of each of its texts.
GET_FIGURE_BOXES_SCRIPT = """
const sides = ["left", "top", "right", "bottom"];
const getBox = (element) => sides.map((side) => element.getBoundingClientRect()[side]);
return [...document.querySelectorAll("svg")]
  .map((figure) => [figure, ...figure.querySelectorAll("text")].map(getBox));
"""

for_both_viewports = pytest.mark.parametrize(
    "page", [DESKTOP_VIEWPORT, PHONE_VIEWPORT], ids=["desktop", "phone"], indirect=True
)


@pytest.fixture(scope="module")
def study(tmp_path_factory, tiny_model):
    """A server of six speakers at two visits, in three windows each. One visit is mislabelled."""
    directory = tmp_path_factory.mktemp("page")
    lines = ["path,speaker,visit,kind,group,age"]
    for index in range(6):
        group = MARKUP_LABEL if index % 2 else "a"
        for visit, kind in enumerate(("low", "high")):
            waveform = make_voice("low" if index == 2 else kind, index + 9 * visit, 3)
            path = write_audio(directory / f"{index}{kind}.wav", waveform)
            lines.append(f"{path.name},<b>s{index},{visit},{kind},{group},{20 + 7 * index}")
    store = directory / "store"
    manifest = write_file(directory / "m.csv", "\n".join(lines))
    embedstore.extract(manifest, store, model=tiny_model, window=1)
    options = {"heads": "ridge", "layers": 1, "folds": 3, "repeats": 1}
    age_run = embedstore.sweep(store, target="age", kind="numeric", **options)["run"]
    kind_run = embedstore.train(store, target="kind", unit="visit", by="group", **options)["run"]
    clip = write_audio(directory / "new.wav", make_voice("high", 12))
    with serve_store(store, token=TOKEN, audio=True) as client:
        yield SimpleNamespace(
            url=client.url, age_run=Path(age_run), kind_run=Path(kind_run), clip=clip
        )


@pytest.fixture(scope="module")
def download_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("downloads")


@pytest.fixture(scope="module")
def browser(download_directory):
    with launch_chromium(download_directory) as browser:
        yield browser


@pytest.fixture
def page(request, browser, study):
    """The browser at the loaded page. Afterwards, checks what must hold after any interaction."""
    browser.set_viewport(getattr(request, "param", DESKTOP_VIEWPORT))
    browser.get(f"{study.url}/?token={TOKEN}")
    browser.wait_for_text("#worst-errors", "Worst errors")
    assert TOKEN not in browser.current_url
    yield browser
    # No markup from the store's labels and ids was interpreted.
    assert browser.title == "embedstore"
    assert browser.find_all("main img, main b") == []
    assert browser.fits_viewport_width()
    assert [entry for entry in browser.get_log("browser") if entry["source"] != "network"] == []
    resources = browser.execute_script("return performance.getEntriesByType('resource')")
    assert all(resource["name"].startswith(study.url) for resource in resources)


@pytest.mark.slow
def test_an_invalid_token_is_reported_and_a_valid_one_survives_a_reload(page):
    page.execute_script("sessionStorage.clear()")
    page.refresh()
    page.wait_for_text("#error-message", "Enter this server's token")
    page.press_keys("wröng", Keys.ENTER)
    page.wait_for_text("#error-message", "invalid")
    page.press_keys(TOKEN, Keys.ENTER)
    page.wait_for_element("circle")
    page.refresh()
    page.wait_for_element("circle")
    assert not page.wait_for_element("#login-form").is_displayed()
    assert TOKEN not in page.current_url


@for_both_viewports
def test_a_speaker_search_shows_neighbours_timelines_and_audio(page, study):
    assert "not diagnoses" in page.get_text("header")
    page.select_option("#run-select", study.kind_run.name)
    page.capture_screenshot("start")
    page.wait_for_element("#speaker-input").send_keys("S3", Keys.ENTER)
    page.wait_for_text("#neighbours", "pairs of the same speaker")
    assert page.is_in_viewport("#neighbours")
    assert len(page.find_all("#map line")) == 5
    assert len(page.find_all("#map .neighbour")) == 5
    assert "<b>s3" in page.get_text("#map text")
    assert "approximate" in page.get_text("#map-hint")
    page.capture_screenshot("neighbours")
    page.wait_for_text("#speaker-details", "2 recordings, 6 segments")
    assert "visit 1" in page.get_text("#speaker-details")
    timelines = page.find_all(".timeline")
    point_counts = [len(chart.find_elements("css selector", ".prediction")) for chart in timelines]
    assert point_counts == [3, 3]
    page.wait_for_element("#speaker-details .link").click()
    wait_until(lambda: page.wait_for_element("#player-audio").get_property("duration") == 1)
    page.capture_screenshot("speaker")


def test_the_selection_is_kept_in_the_url(page, study):
    page.select_option("#class-select", f"group: {MARKUP_LABEL}")
    page.wait_for_text("#speaker-matches", "3 speakers")
    assert len(page.find_all("circle.dimmed")) == 3
    page.select_option("#colour-select", "age")
    page.wait_for_element("#legend .gradient")
    assert len({dot.get_attribute("fill") for dot in page.find_all("circle")}) == 6
    page.select_option("#run-select", study.age_run.name)
    page.wait_for_text("#run-summary", "predicts age")
    page.wait_for_element("#speaker-matches .link").click()
    page.wait_for_text("#speaker-details", "Speaker <b>s1")
    page.refresh()
    page.wait_for_text("#speaker-details", "<b>s1")
    page.wait_for_text("#run-summary", "predicts age")
    page.wait_for_text("#legend", "55")
    page.back()
    wait_until(lambda: not page.wait_for_element("#speaker-details").is_displayed())
    assert page.find_all("#map line") == []
    page.wait_for_element("#filter-input").clear()
    page.wait_for_element("#filter-input").send_keys("age > 50", Keys.ENTER)
    page.wait_for_text("#speaker-matches", "1 speaker: <b>s5")


def test_the_map_is_one_tab_stop_with_arrow_key_navigation(page):
    page.execute_script("arguments[0].focus()", page.wait_for_element("#colour-select"))
    page.press_keys(Keys.TAB, Keys.ARROW_RIGHT, Keys.ARROW_RIGHT, Keys.ENTER)
    page.wait_for_text("#neighbours", "Nearest to <b>s2")
    page.press_keys(Keys.TAB)
    assert page.switch_to.active_element.text == "Choose a file"


@for_both_viewports
def test_chosen_and_dropped_clips_get_a_prediction_or_an_error(page, study, tmp_path):
    page.select_option("#run-select", study.kind_run.name)
    for _ in range(2):  # the same file twice
        page.execute_script("document.getElementById('prediction').replaceChildren()")
        page.wait_for_element("#file-input").send_keys(str(study.clip))
        page.wait_for_text("#prediction", "kind: high")
    assert page.is_in_viewport("#prediction")
    assert "not diagnoses" in page.get_text("#prediction")
    page.capture_screenshot("clip")

    clip_base64 = base64.b64encode(encode_wav(make_voice("low", 3))).decode()
    page.execute_script(DROP_FILE_SCRIPT, page.wait_for_element("#drop-zone"), clip_base64)
    page.wait_for_text("#prediction", "kind: low")
    assert page.get_text("#clip-status") == "Your clip: dropped.wav"
    assert page.find_all("circle.neighbour")

    page.execute_script("scrollTo(0, 9999)")
    page.wait_for_element("#file-input").send_keys(str(write_file(tmp_path / "bad.wav", "text")))
    page.wait_for_text("#error-message", "not audio")
    assert page.is_in_viewport("#error-message")
    assert page.find_all("circle.neighbour") == []
    assert page.get_text("#results") == ""
    page.capture_screenshot("error")


def test_a_double_click_on_record_leaves_no_microphone_open(page):
    page.execute_script(TRACK_MICROPHONES_SCRIPT)
    ActionChains(page).double_click(page.wait_for_element("#record-button")).perform()
    page.wait_for_text("#record-button", "Stop")
    page.execute_async_script("setTimeout(arguments[0], 1200)")
    page.wait_for_element("#record-button").click()
    page.wait_for_text("#neighbours", "Nearest to the recording")
    assert page.execute_script("return microphones.map((stream) => stream.active)") == [False]


def test_a_runs_errors_are_listed_and_its_report_is_saved_and_opened(
    page, study, download_directory
):
    run = study.kind_run
    page.select_option("#run-select", run.name)
    page.wait_for_text("#worst-errors td", "<b>s2 high low")
    page.wait_for_element("#worst-errors [aria-label^=Listen]").click()
    page.wait_for_text("#player-title", "2high.wav")
    page.capture_screenshot("errors")

    page.wait_for_element("#save-report").click()
    download = download_directory / f"{run.name}.html"
    report = (run / "report.html").read_bytes()
    wait_until(lambda: download.exists() and download.read_bytes() == report)

    page.wait_for_element("#open-report").click()
    wait_until(lambda: len(page.window_handles) == 2)
    page_tab, report_tab = page.window_handles
    page.switch_to.window(report_tab)
    page.wait_for_text("body", MARKUP_LABEL)
    page.close()
    page.switch_to.window(page_tab)

    moved_run = run.rename(run.parent.parent / "moved")
    try:
        page.wait_for_element("#open-report").click()
        page.wait_for_text("#error-message", "no finished run")
        wait_until(lambda: page.window_handles == [page_tab])
    finally:
        moved_run.rename(run)


def test_a_report_of_eleven_long_classes_and_one_layer_is_legible_on_a_phone(browser, store):
    speakers = np.arange(66)
    class_indices = speakers % 11
    labels = [
        f"Recurrent depressive disorder, current episode of kind {index}" for index in class_indices
    ]
    noise = np.random.default_rng(0).normal(size=(66, 1, 3, 11))
    vectors = noise + 3 * np.eye(11)[class_indices, None, None]
    write_store(store, pd.DataFrame({"speaker": speakers, "dx": labels}), np.float32(vectors))
    report = embedstore.sweep(store, target="dx", heads="ridge,lda", repeats=1)["report"]
    browser.set_viewport(PHONE_VIEWPORT)
    browser.get(Path(report).as_uri())
    assert browser.fits_viewport_width()
    assert "Score by layer" not in browser.get_text("h2")
    figures = browser.execute_script(GET_FIGURE_BOXES_SCRIPT)
    assert len(figures) == 3
    for boxes in map(np.array, figures):
        figure_box = boxes[0]
        top_left = boxes[1:, :2]
        bottom_right = boxes[1:, 2:]
        assert (top_left >= figure_box[:2] - 1).all()
        assert (bottom_right <= figure_box[2:] + 1).all()
        assert (bottom_right - top_left)[:, 1].min() >= 10  # text height in pixels
        overlap_start = np.maximum(top_left[:, None], top_left)
        overlap_end = np.minimum(bottom_right[:, None], bottom_right)
        is_overlapping = (overlap_end - overlap_start > 3).all(2)
        assert not np.triu(is_overlapping, 1).any()
    browser.execute_script("arguments[0].scrollIntoView()", browser.wait_for_element("figure"))
    browser.capture_screenshot("report")
