"""The files that hold what model processes print."""

from xinf.cluster.logs import MAX_FILE_BYTES, MAX_FILES, LaunchLog


def test_a_chatty_model_fills_a_bounded_space_and_its_last_lines_are_kept(tmp_path):
    log = LaunchLog(tmp_path, "launch")
    for number in range(5000):
        log.append(f"{number:01000}\n".encode())
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 2 * MAX_FILE_BYTES
    lines = LaunchLog(tmp_path, "launch").tail(1000).split()
    assert list(map(int, lines)) == list(range(4000, 5000))


def test_the_logs_of_old_launches_make_room(tmp_path):
    for number in range(MAX_FILES + 20):
        LaunchLog(tmp_path, str(number)).append(b"hello\n")
    assert len(list(tmp_path.iterdir())) <= MAX_FILES
    assert LaunchLog(tmp_path, str(MAX_FILES + 19)).tail(5) == "hello\n"


def test_an_id_is_never_a_path(tmp_path):
    LaunchLog(tmp_path / "logs", "../outside").append(b"\xff\n")
    assert [path.name for path in tmp_path.iterdir()] == ["logs"]


def test_a_log_that_cannot_be_written_warns_once(tmp_path, caplog):
    (tmp_path / "logs").touch()
    log = LaunchLog(tmp_path / "logs", "launch")
    log.append(b"one\n")
    log.append(b"two\n")
    assert (log.tail(5), len(caplog.records)) == ("", 1)
