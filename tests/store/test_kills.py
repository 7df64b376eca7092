from tests.store.kills import kill_often


def test_kills_while_saving_lose_no_finished_message_and_leave_no_wrong_kv(tmp_path):
    _, checked = kill_often(tmp_path, 8)
    assert checked["messages"] > 10
    assert checked["rows"] > 100  # how many more depends on the writing thread's pace
