"""A wall clock that a test can move, for Python processes started with its environment.

Linux has one wall clock for all namespaces, and libfaketime breaks Python's `time.sleep`.
"""

_STARTUP = """\
import pathlib, time

offset = pathlib.Path(__file__).with_name("offset")
true_time = time.time
time.time = lambda: true_time() + float(offset.read_text())
time.time_ns = lambda: int(time.time() * 1e9)
"""


class MovableClock:
    def __init__(self, folder):
        folder.mkdir()
        self._folder = folder
        self.environment = {"PYTHONPATH": str(folder)}
        self.set_ahead(0)
        (folder / "sitecustomize.py").write_text(_STARTUP)

    def set_ahead(self, seconds):
        """Of the true time; behind it if negative."""
        draft = self._folder / "draft"
        draft.write_text(str(seconds))
        draft.replace(self._folder / "offset")
