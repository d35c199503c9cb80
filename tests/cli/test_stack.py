"""One stack through its life, on a real server with keys. The tests run in order."""

import shutil

import pytest

from tests.api.tiny import write_model
from tests.cli.commands import complaint, output, xinf
from tests.servers import Server, free_port, wait_until
from xinf import PermissionDeniedError, RESTfulClient

SECRET = "the operator's own secret"
SMALL = 'model_name = "tiny"\nn_gpu = 0\ncontext_length = 64\n'


class Site:
    def __init__(self, folder):
        self.file = folder / "stack.toml"
        self.server = Server(folder / "home", api_key=SECRET)
        self.server.command += ["--config", str(self.file)]

    def write(self, **entries):
        tables = (f"[models.{uid}]\n{fields}\n" for uid, fields in entries.items())
        self.file.write_text("version = 1\n[models]\n" + "".join(tables))

    def command(self, *flags):
        return "apply", self.file, "-e", self.server.url, "-ak", SECRET, *flags

    def apply(self, *flags):
        return output(*self.command(*flags)).splitlines()

    def wait_for_start(self):
        wait_until(lambda: "The stack is applied" in self.server.log, "the stack is applied")

    def models(self):
        return {model["id"]: model for model in self.server.get("/v1/models").json()["data"]}

    def pids(self):
        return {uid: {r["pid"] for r in each["replicas"]} for uid, each in self.models().items()}

    def answers(self, uid):
        return self.server.post(
            "/v1/completions", {"model": uid, "prompt": "a", "max_tokens": 1}
        ).ok


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    site = Site(folder := tmp_path_factory.mktemp("site"))
    write_model(folder / "tiny")
    # Its config passes every check, and only loading its weights can fail.
    shutil.copytree(folder / "tiny", folder / "damaged")
    weights = folder / "damaged/model.safetensors"
    weights.write_bytes(weights.read_bytes().replace(b"mlp.up_proj", b"mlp.no_proj"))
    site.write(a=SMALL, mistyped=SMALL + "max_num_sequences = 2")
    with site.server:
        site.wait_for_start()
        yield site


def test_serve_launches_its_file_and_outlives_an_entry_that_fails(site):
    assert "The stack is applied, except for mistyped" in site.server.log
    assert list(site.models()) == ["a"]
    assert site.answers("a")


def test_another_spelling_of_a_launch_keeps_its_process(site):
    before = site.pids()
    site.write(a='model_name = "./tiny/"\nn_gpu = "0"\ncontext_length = 64\nmodel_type = "llm"')
    assert site.apply() == ["keep a: done."]
    assert site.pids() == before


def test_a_dry_run_shows_the_plan_and_changes_nothing(site):
    before = site.pids()
    site.write(a=SMALL + "max_num_seqs = 2", b=SMALL)
    relaunch, launch = site.apply("--dry-run")
    assert relaunch == "relaunch a (max_num_seqs): planned."
    assert launch == f"launch b ({site.file.parent / 'tiny'}): planned."
    site.write()
    assert site.apply("--dry-run", "--prune") == ["terminate a (not listed): planned."]
    assert site.apply() == ["leave a (not listed): done."]
    assert site.pids() == before


def test_a_mistake_in_the_last_entry_stops_the_whole_file(site):
    before = site.pids()
    site.write(a=SMALL + "replica = 2", b=SMALL + "max_num_sequences = 2")
    assert f"{site.file}: models.b.max_num_sequences: " in complaint(*site.command())
    assert site.pids() == before


def test_an_entry_that_cannot_be_placed_costs_no_running_model(site):
    before, misplaced = site.pids(), 'model_name = "tiny"\ngpu_idx = [900]'
    site.write(a=misplaced)
    changed = xinf(*site.command())
    assert (changed.returncode, changed.stderr) == (1, "Error: a failed.\n")
    assert "left as it is" in changed.stdout
    site.write(renamed=misplaced)
    assert "leave a (not pruned" in xinf(*site.command("--prune")).stdout
    assert site.pids() == before


@pytest.mark.slow
def test_a_relaunch_that_fails_to_load_puts_the_old_launch_back(site):
    site.write(a=SMALL.replace("tiny", "damaged"))
    result = xinf(*site.command())
    assert result.returncode == 1
    assert "Its last launch was put back." in result.stdout
    assert site.answers("a")
    site.write(a=SMALL)
    assert site.apply() == ["keep a: done."]


def test_a_new_count_scales_and_keeps_the_first_process(site):
    before = site.pids()["a"]
    site.write(a=SMALL + "replica = 2")
    assert site.apply() == ["scale a (1 to 2): done."]
    assert site.pids()["a"] > before


def test_any_other_change_relaunches(site):
    before = site.pids()["a"]
    site.write(a=SMALL.replace("64", "32"))
    assert site.apply() == ["relaunch a (context_length): done."]
    assert site.pids()["a"].isdisjoint(before)
    assert (site.models()["a"]["context_length"], site.models()["a"]["replica"]) == (32, 1)


def test_a_restart_keeps_the_launch_that_is_coming_back(site):
    created = site.models()["a"]["created"]
    site.server.__exit__()
    site.server.start()
    assert site.apply() == ["keep a: done."]
    assert "keep a: done." in site.server.log
    assert (site.models()["a"]["created"], site.models()["a"]["state"]) == (created, "ready")


def test_only_an_admin_may_apply_and_prune(site):
    key = site.server.post("/v1/keys", {"name": "app"}).json()["secret"]
    with RESTfulClient(site.server.url, key) as client, pytest.raises(PermissionDeniedError):
        client.apply_stack({}, prune=True)
    site.write()
    assert site.apply("--prune") == ["terminate a (not listed): done."]
    assert site.models() == {}


@pytest.mark.parametrize(
    ("command", "entry", "field"),
    [("serve", "replica = 0", "replica"), ("supervisor", "quantization = 'Q0'", "quantization")],
)
def test_a_bad_file_stops_a_server_before_it_serves(tmp_path, command, entry, field):
    site = Site(tmp_path)
    site.write(a=f'model_name = "gpt-2"\n{entry}')
    line = complaint(command, "--port", free_port(), "--config", site.file, timeout=60)
    assert f"stack.toml: models.a.{field}" in line
