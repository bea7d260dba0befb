"""Schedules: plain data that arranges a kernel's loops and storage, and the rules that write the default one."""
