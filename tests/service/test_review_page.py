"""The review page in a browser, against a real server on a loopback port."""

import io
import json
import re
import signal
import subprocess
import sys
import threading
import wave
from contextlib import contextmanager

import httpx
import numpy as np
import pytest
from selenium.webdriver import ActionChains

from embedstore.diarization.review_page import render_snapshot
from embedstore.extraction.review_listing import read_review_listing
from embedstore.service.review_app import create_review_server
from embedstore.service.server import open_listening_socket
from helpers.audio import estimate_pitch
from helpers.browser import DESKTOP_VIEWPORT, PHONE_VIEWPORT, launch_chromium
from helpers.diarized import (
    HIGH_HZ,
    HIGH_TURNS,
    LOW_TURNS,
    read_participant_turns,
    segment_with_result,
    write_two_tone_recording,
)
from helpers.polling import wait_until
from helpers.service import TOKEN

pytestmark = pytest.mark.slow

# The slash makes a subdirectory.
MARKUP_NAME = "x</script><img src=x onerror=document.title=1> #1 50%.wav"
FIRST = "section:first-child"
LAST = "section:last-child"
PLAYBACK_TIME_SCRIPT = "return document.querySelector('audio').currentTime"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with launch_chromium(tmp_path_factory.mktemp("downloads")) as browser:
        browser.set_viewport(DESKTOP_VIEWPORT)
        yield browser


@pytest.fixture
def turns(corpus, tmp_path):
    for name in ("a.wav", MARKUP_NAME):
        write_two_tone_recording(corpus / name)
    segment_with_result(corpus, tmp_path / "turns")
    return tmp_path / "turns"


@contextmanager
def serve_review(directory):
    with open_listening_socket("127.0.0.1", 0) as listener:
        server = create_review_server(directory, TOKEN)
        thread = threading.Thread(target=server.run, args=([listener],))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread.start()
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join()


def click_and_wait(browser, section, button, expected_text):
    browser.wait_for_element(f"{section} {button}").click()
    browser.wait_for_text(section, expected_text)


def test_clicks_are_saved_and_can_be_undone(browser, turns):
    rttm_path = turns / "a.rttm"
    with serve_review(turns) as url:
        browser.get(f"{url}/?token={TOKEN}")
        browser.wait_for_element(f"{FIRST} .speaker button").click()
        wait_until(lambda: browser.execute_script(PLAYBACK_TIME_SCRIPT) > 0)
        ActionChains(browser).double_click(browser.wait_for_element(".swap")).perform()
        browser.wait_for_text(FIRST, "Roles swapped. Saved.")
        assert read_participant_turns(rttm_path) == HIGH_TURNS
        click_and_wait(browser, LAST, ".exclude", "Excluded. Saved.")
        assert list(turns.rglob("*.rttm")) == [rttm_path]
        browser.capture_screenshot("review")

        browser.refresh()
        browser.wait_for_text(FIRST, "Roles swapped.")
        assert TOKEN not in browser.current_url
        assert browser.get_text(f"{LAST} h2") == MARKUP_NAME
        click_and_wait(browser, FIRST, ".swap", "Saved.")
        assert read_participant_turns(rttm_path) == LOW_TURNS
        click_and_wait(browser, LAST, ".include", "Saved.")
        assert len(list(turns.rglob("*.rttm"))) == 2


def test_unsaved_click_is_reported(browser, turns):
    rttm_path = turns / "a.rttm"
    with serve_review(turns) as url:
        browser.get(f"{url}/?token={TOKEN}")
        browser.wait_for_element(FIRST)
        rttm_path.write_text(rttm_path.read_text() + ";; edited meanwhile\n")
        click_and_wait(browser, FIRST, ".swap", "Not saved. The turn file has changed")
        assert browser.get_text(f"{FIRST} .status") == "Edited by hand."
    click_and_wait(browser, LAST, ".exclude", "Not saved. The server did not respond")
    assert browser.get_text(f"{LAST} .status") == ""
    assert read_participant_turns(rttm_path) == LOW_TURNS


def test_snapshot_plays_the_recording_and_offers_no_decision(browser, turns):
    browser.get((turns / "check.html").as_uri())
    browser.wait_for_element(f"{LAST} [data-role=interviewer] button").click()
    wait_until(lambda: browser.execute_script(PLAYBACK_TIME_SCRIPT) > HIGH_TURNS[1][0])
    assert browser.get_text(f"{LAST} h2") == MARKUP_NAME
    assert browser.find_all(".buttons button") == []
    assert f"embedstore review {turns}" in browser.get_text("#read-only")


def test_thousands_of_recordings_are_paginated(browser, turns, tmp_path):
    entry = read_review_listing(turns)["recordings"][0]
    entries = [entry | {"name": f"p{index}.wav"} for index in range(5000)]
    entries[4321]["confidence"] = 0.1
    page_path = tmp_path / "large.html"
    page_path.write_text(render_snapshot({"recordings": entries, "skipped": []}, "turns"))
    assert page_path.stat().st_size < 1000 * len(entries)
    browser.get(page_path.as_uri())
    click_and_wait(browser, "body", "#next", "26 to 50 of 5,000")
    browser.select_option("#order", "Lowest confidence first")
    assert browser.get_text(f"{FIRST} h2") == "p4321.wav"
    browser.wait_for_element("#search").send_keys("P4999")
    assert browser.get_text("h2") == "p4999.wav"
    browser.set_viewport(PHONE_VIEWPORT)
    browser.capture_screenshot("review-snapshot")
    assert browser.fits_viewport_width()
    browser.set_viewport(DESKTOP_VIEWPORT)


def test_preview_has_the_voice_that_the_file_names(corpus, turns):
    with serve_review(turns) as url, httpx.Client(base_url=url, trust_env=False) as client:
        assert client.get("/recordings").status_code == 401
        client.headers["authorization"] = f"Bearer {TOKEN}"
        entry, other_entry = client.get("/recordings").json()["recordings"]
        path = f"/recordings/{entry['id']}"
        version = {"version": entry["version"]}
        response = client.post(f"{path}/swap", params=version, headers={"authorization": ""})
        assert response.status_code == 401
        version = {"version": client.post(f"{path}/swap", params=version).json()["version"]}
        response = client.get(f"{path}/preview", params={"role": "participant", **version})
        with wave.open(io.BytesIO(response.content)) as file:
            samples = np.frombuffer(file.readframes(file.getnframes()), "<i2")
        assert estimate_pitch(samples) == pytest.approx(HIGH_HZ, abs=5)

        (corpus / MARKUP_NAME).unlink()
        query = {"role": "participant", "version": other_entry["version"]}
        response = client.get(f"/recordings/{other_entry['id']}/preview", params=query)
        assert "If it has moved" in response.json()["detail"]


def test_command_prints_its_url_and_updates_the_snapshot(turns):
    command = [sys.executable, "-m", "embedstore.cli", "review", turns, "--json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as process:
        try:
            pattern = r"(http://127\.0\.0\.1:\d+)/(\?token=\w+)"
            url, query = re.search(pattern, process.stderr.readline()).groups()
            assert httpx.get(f"{url}/recordings{query}", trust_env=False).status_code == 200
            (turns / "a.rttm").unlink()
        finally:
            process.send_signal(signal.SIGTERM)
        result = json.loads(process.communicate()[0])
    assert result["excluded"] == ["a.wav"]
    assert '"is_excluded":true' in (turns / "check.html").read_text()
