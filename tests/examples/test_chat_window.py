import shutil
import subprocess
from pathlib import Path

import pytest
from support import run_python
from tiny_models import tiny_model

# In a child, since Xlib ends a process whose display goes away.
DRIVE = """
import sys, time
sys.path += sys.argv[2:]
import chat_window, pyllama as pl
from scripted import scripted
from support import Gate

gate = Gate()

def hold(request, index):
    if (request, index) == (0, len("Once upon")):
        gate(None, [])

def drive(window):
    def until(condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline, shown()
            window.update()
            time.sleep(0.005)

    def shown():
        return window.log.get("1.0", "end-1c")

    def press(*keys):
        for key in keys:
            window.entry.event_generate(f"<Key-{key}>")

    def can_stop():
        return window.stop_button.instate(["!disabled"])

    window.wait_visibility()
    window.entry.focus_force()
    until(lambda: window.focus_get() is window.entry)
    assert not can_stop()
    press("Return", *"tale", "Return")
    until(lambda: shown() == "tale\\nOnce upon")

    # The model is held in the middle of a step, and the window still takes keys and clicks.
    gate.wait()
    press(*"hi", "Return")
    assert window.entry.get() == "hi" and can_stop()
    for event in ("<Enter>", "<ButtonPress-1>", "<ButtonRelease-1>"):
        window.stop_button.event_generate(event, x=5, y=5)
    until(lambda: not can_stop())
    gate.open()

    press("Return")
    until(lambda: not can_stop())
    assert [message["content"] for message in window.talk.messages] == ["hi", "Hello."]

    window.entry.insert(0, "word " * 5000)
    press("Return")
    until(lambda: not can_stop())
    print(shown().replace("word ", ""))
    window.destroy()

from pyllama.llm.runner import Runner
Runner.start = scripted("Once upon a time", "Hello.", "", before_token=hold)
chat_window.ChatWindow.mainloop = drive
sys.stderr = sys.stdout  # for the progress bar
chat_window.main(sys.argv[1:2])
"""


@pytest.fixture
def display(monkeypatch):
    pytest.importorskip("tkinter", reason="this Python has no tkinter", exc_type=ImportError)
    if not shutil.which("Xvfb"):
        pytest.skip("it needs Xvfb")
    command = ["Xvfb", "-displayfd", "1", "-nolisten", "tcp", "-screen", "0", "800x600x24"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            monkeypatch.setenv("DISPLAY", f":{int(server.stdout.readline())}")
            yield
        finally:
            server.terminate()


def test_the_window_streams_stays_responsive_and_stops(display, examples):
    shown = run_python(DRIVE, tiny_model("llama"), examples, Path(__file__).parent)
    assert "tale\nOnce upon [stopped]\n\nhi\nHello.\n\nword\n[" in shown
    assert "4096" in shown.rpartition("word\n")[2]  # the error of a message that is too long
