/* DLPack's capsules, for tensors on a GPU. They are in C since a deleter may run in any state of the interpreter. */
#include "binding.h"

#include <stdlib.h>

static const char PLAIN[] = "dltensor", VERSIONED[] = "dltensor_versioned";
enum { MAJOR_VERSION = 1, READ_ONLY = 1 };

typedef struct Versioned {
    uint32_t major, minor;
    void *manager_ctx;
    void (*deleter)(struct Versioned *self);
    uint64_t flags;
    DLTensor dl_tensor;
} Versioned;

/* What a type offers as __dlpack_c_exchange_api__, from DLPack 1.3. */
typedef struct {
    uint32_t major, minor;
    void *older, *allocate, *export_owned, *import_owned;
    int (*describe)(void *object, DLTensor *tensor); /* may be null */
    int (*current_stream)(DLDeviceType type, int32_t device, void **stream);
} Exchange;

static int is_dense(const DLTensor *tensor) {
    int dense = 1;
    for (int64_t axis = tensor->ndim - 1, step = 1; tensor->strides && axis >= 0; step *= tensor->shape[axis--]) {
        if (!tensor->shape[axis]) return 1;
        dense &= tensor->shape[axis] == 1 || tensor->strides[axis] == step;
    }
    return dense;
}

static PyObject *described(const DLTensor *tensor, int is_writable) {
    DLDataType type = tensor->dtype;
    return Py_BuildValue("iiK(iii)NNN", (int)tensor->device.device_type, (int)tensor->device.device_id,
                         (unsigned long long)((uintptr_t)tensor->data + tensor->byte_offset), type.code, type.bits,
                         type.lanes, integers(tensor->shape, tensor->ndim),
                         is_dense(tensor) ? Py_NewRef(Py_None) : integers(tensor->strides, tensor->ndim),
                         PyBool_FromLong(is_writable));
}

PyObject *read_capsule(PyObject *module, PyObject *capsule) {
    if (PyCapsule_IsValid(capsule, PLAIN)) return described(PyCapsule_GetPointer(capsule, PLAIN), 1);
    Versioned *managed = PyCapsule_GetPointer(capsule, VERSIONED);
    if (!managed) return 0;
    if (managed->major != MAJOR_VERSION) return PyErr_Format(PyExc_BufferError, "DLPack %u is too new", managed->major);
    return described(&managed->dl_tensor, !(managed->flags & READ_ONLY));
}

PyObject *read_exchanged(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    if (count != 2) return PyErr_Format(PyExc_TypeError, "read_exchanged takes 2 arguments");
    if (!PyCapsule_IsValid(arguments[0], "dlpack_exchange_api")) Py_RETURN_NONE;
    const Exchange *exchange = PyCapsule_GetPointer(arguments[0], "dlpack_exchange_api");
    if (exchange->major != MAJOR_VERSION || !exchange->describe) Py_RETURN_NONE;
    DLTensor tensor;
    void *stream = 0;
    if (exchange->describe(arguments[1], &tensor)) return 0;
    if (tensor.device.device_type == kDLCUDA && exchange->current_stream(kDLCUDA, tensor.device.device_id, &stream))
        return 0;
    return stream ? Py_NewRef(Py_None) : described(&tensor, 1);
}

typedef struct {
    union {
        DLManagedTensor plain;
        Versioned versioned;
    } managed;
    int64_t sizes[]; /* the shape, and then the strides */
} Exported;

static void release(void *exported, PyObject *owner) {
    if (Py_IsInitialized()) {
        PyGILState_STATE state = PyGILState_Ensure();
        Py_DECREF(owner);
        PyGILState_Release(state);
    }
    free(exported);
}

static void delete_plain(DLManagedTensor *managed) { release(managed, managed->manager_ctx); }
static void delete_versioned(Versioned *managed) { release(managed, managed->manager_ctx); }

/* A consumer renames the capsule, and calls the deleter itself. */
static void delete_unused(PyObject *capsule) {
    if (PyCapsule_IsValid(capsule, PLAIN)) delete_plain(PyCapsule_GetPointer(capsule, PLAIN));
    else if (PyCapsule_IsValid(capsule, VERSIONED)) delete_versioned(PyCapsule_GetPointer(capsule, VERSIONED));
}

PyObject *make_capsule(PyObject *module, PyObject *arguments) {
    PyObject *owner, *shape;
    unsigned long long address;
    int device, is_versioned;
    DLDataType type;
    if (!PyArg_ParseTuple(arguments, "OiK(BBH)O!p", &owner, &device, &address, &type.code, &type.bits, &type.lanes,
                          &PyTuple_Type, &shape, &is_versioned))
        return 0;
    int32_t rank = (int32_t)PyTuple_Size(shape);
    Exported *exported = malloc(sizeof(Exported) + 2 * (size_t)rank * sizeof(int64_t));
    if (!exported) return PyErr_NoMemory();
    int64_t *sizes = exported->sizes;
    DLTensor tensor = {(void *)(uintptr_t)address, {kDLCUDA, device}, rank, type, sizes, sizes + rank, 0};
    for (int64_t axis = rank - 1, step = 1; axis >= 0; step *= tensor.shape[axis--]) {
        tensor.shape[axis] = PyLong_AsLongLong(PyTuple_GetItem(shape, axis));
        tensor.strides[axis] = step;
    }
    if (is_versioned) exported->managed.versioned = (Versioned){MAJOR_VERSION, 1, owner, delete_versioned, 0, tensor};
    else exported->managed.plain = (DLManagedTensor){tensor, owner, delete_plain};
    PyObject *capsule = PyErr_Occurred() ? 0 : PyCapsule_New(exported, is_versioned ? VERSIONED : PLAIN, delete_unused);
    if (capsule) Py_INCREF(owner);
    else free(exported);
    return capsule;
}
