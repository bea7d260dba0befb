"""The LLVM back end, for x86-64 and AArch64. It writes text with explicit vectors."""
