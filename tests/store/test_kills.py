from tests.store.kills import kill_often
from tests.store.rows import kv_files


def test_kills_while_saving_lose_no_finished_message_and_leave_no_wrong_kv(tmp_path):
    _, checked_messages = kill_often(tmp_path, 15)
    assert checked_messages > 20 and kv_files(tmp_path)
