"""The memory that a process has used, on Linux."""

from pathlib import Path


def peak_megabytes():
    """Unlike `getrusage`, this leaves out what the parent had used when it started the process."""
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) >> 10
