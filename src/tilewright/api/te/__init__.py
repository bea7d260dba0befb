"""Tensor expressions and hand-written schedules. `tilewright.te` lists the public names."""
