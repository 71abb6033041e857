import re
from pathlib import Path

import pytest

import reshard as rs
from reshard.cli import main
from tests.checkpoint.samples import RULES_TEXT, assert_holds, model, names_in, rules, saved, tp

SCHEMES = ["gs", "s3", "hf", "https", "GS", "git+ssh", "simplecache::s3"]
URLS = [*(f"{scheme}://bucket/x" for scheme in SCHEMES), "file:///x", "gs:/bucket/x.safetensors"]
PLAN = "plan S0 R --shape 4 --mesh tp=2"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class CachedPath:
    """Like a cloud library's path, it prints as a URL and opens as a local copy."""

    def __init__(self, url):
        self.url = url

    def __str__(self):
        return self.url

    def __fspath__(self):
        return "cache"


@pytest.mark.parametrize("kind", [str, Path, CachedPath])
@pytest.mark.parametrize("url", URLS)
def test_a_url_is_refused_before_anything_is_created(tmp_path, url, kind):
    path = kind(url)
    for call in (saved, lambda p: rs.load(p, rules(2)), lambda p: rs.Rules.from_toml(p, tp(2))):
        with pytest.raises(ValueError, match=f"{re.escape(str(path))} is a URL.*Mount the bucket"):
            call(path)
    assert not names_in(tmp_path)


@pytest.mark.parametrize(
    "command",
    [
        "inspect {}",
        "inspect in --mesh tp=2 --rules {}",
        "inspect in --source-mesh tp=2 --source-rules {}",
        "convert {} out",
        "convert in {}",
        "convert in {} --dry-run",
        "convert in out --mesh tp=2 --rules {}",
        "convert in out --source-mesh tp=2 --rules {}",
        PLAN + " --html {}",
    ],
)
def test_every_path_of_the_command_line_refuses_a_url(tmp_path, capsys, command):
    saved("in")
    try:
        status = main(command.format("s3://bucket/x").split())
    except SystemExit as stop:
        status = stop.code
    printed = capsys.readouterr()
    assert status and not printed.out
    assert re.fullmatch(r".*s3://bucket/x is a URL.*Mount the bucket.*\n", printed.err)
    assert names_in(tmp_path) == ["in"]


@pytest.mark.parametrize("name", ["12:30", "run:1/a", "a/gs:/b", "c:/a", "./gs:/a", "{}/gs:/a"])
def test_local_names_may_have_a_colon(tmp_path, name):
    name = name.format(tmp_path)
    saved(name)
    Path(name, "r.toml").write_text(RULES_TEXT)
    assert_holds(rs.load(name, rs.Rules.from_toml(f"{name}/r.toml", tp(3))), model())
    assert main([*PLAN.split(), "--html", f"{name}/plan.html"]) == 0
    assert names_in(tmp_path / name) == ["model.safetensors", "plan.html", "r.toml"]
