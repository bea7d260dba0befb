/* What the files of the Python module share. */
#ifndef TILEWRIGHT_BINDING_H
#define TILEWRIGHT_BINDING_H

#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include "runtime.h"

/* binding.c */
PyObject *integers(const int64_t *values, Py_ssize_t count);

/* dlpack.c */
PyObject *read_capsule(PyObject *module, PyObject *capsule);
PyObject *read_exchanged(PyObject *module, PyObject *const *arguments, Py_ssize_t count);
PyObject *make_capsule(PyObject *module, PyObject *arguments);

#endif
