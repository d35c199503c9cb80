import pytest

from xinf.cli import stack_file
from xinf.errors import InvalidRequestError

ENTRY = 'version = 1\n[models.a]\nmodel_name = "team/a"\n'


def read(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    with path.open("rb") as file:
        return stack_file.read(file)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, line_end):
    text = ENTRY + 'envs.NOTE = """naïve\n猫"""\n'
    models = read(tmp_path / "stack.toml", text.replace("\n", line_end).encode(encoding))
    assert models == {"a": {"model_name": "team/a", "envs": {"NOTE": "naïve\n猫"}}}


def test_relative_paths_start_at_the_file_and_other_names_are_left_alone(tmp_path, monkeypatch):
    for folder in ("site/weights", "team/a"):
        (tmp_path / folder).mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    text = f"""{ENTRY}
    [models.b]
    model_name = "weights"
    peft_model_config.lora_list = [{{ lora_name = "x", local_path = "../lora" }}]
    [models."c.1"]
    model_name = "gpt-2"
    model_path = "absent.gguf"
    """
    a, b, c = read(tmp_path / "site/stack.toml", text).values()
    assert a == {"model_name": "team/a"}
    assert b["model_name"] == str(tmp_path / "site/weights")
    assert b["peft_model_config"]["lora_list"][0]["local_path"] == str(tmp_path / "lora")
    assert c == {"model_name": "gpt-2", "model_path": str(tmp_path / "site/absent.gguf")}


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("", "version = 1"),
        ("version = 2", "reads version 1, not 2"),
        ("version = true", "reads version 1, not True"),
        ("version = 1", r"\[models.chat\]"),
        ("version = 1\n[model.a]", "model: unknown field"),
        ("version = 1\n[[models]]\nmodel_name = 'a'", r"\[models.chat\]"),
        ("version = 1\n[models]\na = 'team/a'", "models.a: should be a table"),
        ("version = 1\n[models.a]", "models.a.model_name: field required"),
        ("version = 1\n[models.qwen2.5]\nmodel_name = 'a'", r'\[models."qwen2.5"\]'),
        ("version = 1\n[models.'a b']\nmodel_name = 'a'", "models.a b.model_uid: a uid is"),
        (ENTRY + "replica = two", "line 4"),
        (ENTRY + "[models.a]", "line 4"),
        (ENTRY + "replica = 0", "models.a.replica: "),
        (ENTRY + "model_uid = 'b'", "models.a.model_uid: "),
        (ENTRY + "revision = 2024-01-31", "models.a.revision: dates"),
        (ENTRY + "deep = " + "[" * 5000, "nested too deeply"),
        ((ENTRY + "# naïve").encode("latin-1"), "line 4 is not UTF-8"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_a_mistake_is_named_by_its_line_or_its_field(tmp_path, content, complaint):
    with pytest.raises(InvalidRequestError, match=f"stack.toml: .*{complaint}"):
        read(tmp_path / "stack.toml", content)
