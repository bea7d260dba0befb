"""Exports a model as a folder for C and C++ programs, which needs neither Python nor LLVM."""
