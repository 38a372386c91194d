"""Saved settings that are wrong or damaged lose as little as they can."""

import json

import pytest
from comfy_home import needs_comfy
from comfy_server import serve
from comfyui_lockstep.nodes.sidebar.settings import Settings

RIGHT = '"enabled": true, "wire": "8-bit"'


@pytest.mark.parametrize(
    ("wrong", "name"),
    [
        ('"ring": 1' + "0" * 400, "ring"),
        ('"memory_gb": ' + "9" * 5000, "memory_gb"),
        ('"step_cache": NaN', "step_cache"),
        ('"weights": "all"', "weights"),
        ('"devices": "' + " " * 9000 + '"', "devices"),
        ('"attention": ' + "[" * 200 + "]" * 200, "attention"),
        ('"colour": 1', "colour"),
    ],
    ids=lambda value: value[:12],
)
def test_one_wrong_value_is_named_and_the_others_hold(tmp_path, wrong, name):
    (path := tmp_path / "lockstep.json").write_text(f"{{{wrong}, {RIGHT}}}")
    settings, (notice,) = Settings.read(path)
    assert settings == Settings().changed(json.loads(f"{{{RIGHT}}}"))
    assert name in notice
    assert len(notice) < 400


@pytest.mark.parametrize("content", [b"{", b"\0" * 100, b"[" * 10_000, b"[]", b" " * 10**6], ids=len)
def test_a_file_that_is_no_json_is_set_aside(tmp_path, content):
    (path := tmp_path / "lockstep.json").write_bytes(content)
    settings, (notice,) = Settings.read(path)
    settings.write(path)
    assert settings == Settings()
    assert "lockstep.json.damaged" in notice
    assert (tmp_path / "lockstep.json.damaged").read_bytes() == content


@pytest.mark.host
@pytest.mark.long
@needs_comfy
def test_the_sidebar_names_wrong_settings_until_they_are_saved_again(tmp_path):
    (tmp_path / "user").mkdir()
    (tmp_path / "user/lockstep.json").write_text(f'{{"ring": 1{"0" * 400}, "ulysses": 3, {RIGHT}}}')
    with serve(tmp_path) as server:
        settings, (notice,) = server.call("/lockstep/settings"), server.status()["notices"]
        assert (settings["enabled"], settings["wire"], settings["ulysses"]) == (True, "8-bit", 0)
        assert "ring is" in notice
        assert "ulysses 3" in notice
        server.call("/lockstep/settings", {})
        assert server.status()["notices"] == []
