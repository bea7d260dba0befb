"""The memory that a process has used, on Linux."""

from pathlib import Path


def resident_bytes(field):
    """`field` is "VmRSS" for the present size, or "VmHWM" for the peak."""
    status = Path("/proc/self/status").read_text()
    return int(status.partition(f"{field}:")[2].split()[0]) << 10


def peak_megabytes():
    """Unlike `getrusage`, this leaves out what the parent had used when it started the process."""
    return resident_bytes("VmHWM") >> 20
