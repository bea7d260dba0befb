"""A long compile shows a bar on a terminal, and nothing anywhere else."""

import io
import sys
import threading

import pytest
from small_network import dense

import tilewright as tw
from tilewright.driver import kernel_jobs, progress


class Screen(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.is_terminal, self.has_count = is_terminal, threading.Event()

    def isatty(self):
        return self.is_terminal

    def write(self, text):
        if "building kernels" in text and "0/1" in text:
            self.has_count.set()
        return super().write(text)


def test_a_long_compile_shows_its_stage_and_its_kernels(monkeypatch):
    generate, screen = kernel_jobs.generate_code, Screen(is_terminal=True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    monkeypatch.setattr(kernel_jobs, "generate_code", lambda *given: screen.has_count.wait(60) and generate(*given))
    tw.compile(dense())
    assert screen.has_count.is_set() and screen.getvalue().endswith("\x1b[2K") and sys.stderr is screen


@pytest.mark.parametrize(("is_terminal", "delay"), [(False, 0), (True, 600)])
def test_silence_off_a_terminal_and_for_a_short_compile(is_terminal, delay, monkeypatch):
    monkeypatch.setattr(sys, "stderr", screen := Screen(is_terminal))
    monkeypatch.setattr(progress, "DELAY_SECONDS", delay)
    tw.compile(dense())
    assert screen.getvalue() == ""
