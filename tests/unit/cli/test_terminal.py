import asyncio
import logging

from blockzoo.cli import terminal


def test_a_log_message_is_printed_once_in_each_command(capsys):
    for _ in range(2):
        with terminal.notes():
            for count in (1, 2, 1):
                logging.getLogger("blockzoo.data").info("Skipped %d.", count)
            terminal.note("(stopped)")
            terminal.note("(stopped)")
        assert capsys.readouterr().err.splitlines() == ["Skipped 1.", "Skipped 2.", "(stopped)", "(stopped)"]


def test_a_failed_write_that_nobody_awaits_logs_no_traceback(caplog):
    async def save():
        asyncio.get_running_loop().create_future().set_exception(ValueError("File too large"))

    caplog.set_level(logging.ERROR, "asyncio")
    asyncio.run(save())
    assert "never retrieved" in caplog.text
    caplog.clear()
    with terminal.notes():
        asyncio.run(save())
    assert not caplog.records


def test_a_write_that_a_failed_save_never_started_gives_no_warning(recwarn):
    async def write():
        return None

    write()
    assert "never awaited" in str(recwarn.pop(RuntimeWarning).message)
    with terminal.notes():
        write()
    assert not recwarn
