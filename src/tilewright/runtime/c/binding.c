/* The runtime as a Python module, on the stable ABI. It is private: `_native.pyi` describes it. */
#include "binding.h"

#include <stdatomic.h>
#include <stdlib.h>
#ifdef __GLIBC__
#include <malloc.h>
#endif

/* While there are spare results, a thread frees those that expire. It never touches Python, so it may start wherever an
 * array is dropped, and may still be asleep at exit. A forked child lacks it, so these name a generation of forks. */
static tw_thread *timer;
static int timer_started_in;
static atomic_int timer_running_in; /* 0 once it has decided to end */

static int claim_timer(int generation) { return atomic_exchange(&timer_running_in, generation) != generation; }

static void free_results_as_they_expire(void *unused) {
    do {
        tw_sleep(TW_SPARE_NANOSECONDS);
        tw_free_expired_results();
        timer_running_in = 0; /* before the last look, so that whoever drops a result after it starts a new thread */
    } while (tw_spare_result_bytes() && claim_timer(tw_fork_count() + 1));
}

/* Needs the GIL, which guards `timer`. */
static void drop_result(void *data, int64_t unused) {
    if (!tw_drop_result(data)) return;
    int generation = tw_fork_count() + 1;
    if (!claim_timer(generation)) return;
    if (timer && timer_started_in == generation) tw_thread_join(timer);
    timer = tw_thread_start(free_results_as_they_expire, 0);
    timer_started_in = generation;
    if (timer) return;
    timer_running_in = 0;
    tw_free_spare_results(); /* as nothing would free them later */
}

typedef struct {
    PyObject_HEAD
    tw_block block;
    void (*release)(void *data, int64_t bytes);
} Memory;

static PyTypeObject *memory_type;

static int memory_buffer(PyObject *self, Py_buffer *view, int flags) {
    tw_block *block = &((Memory *)self)->block;
    return PyBuffer_FillInfo(view, self, block->data, block->bytes, 0, flags);
}

static void memory_free(PyObject *self) {
    Memory *memory = (Memory *)self;
    memory->release(memory->block.data, memory->block.bytes);
    PyObject_Free(self);
    Py_DECREF(memory_type);
}

static PyType_Slot memory_slots[] = {{Py_bf_getbuffer, memory_buffer}, {Py_tp_dealloc, memory_free}, {0, 0}};
static PyType_Spec memory_spec = {"tilewright.runtime._native.Memory", sizeof(Memory), 0,
                                  Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, memory_slots};

/* An object that owns some memory, and ends by passing it to `release`. */
static PyObject *own(void *data, int64_t bytes, void (*release)(void *, int64_t)) {
    Memory *memory = data ? PyObject_New(Memory, memory_type) : 0;
    if (!memory) {
        release(data, 0);
        return PyErr_NoMemory();
    }
    memory->block = (tw_block){data, bytes};
    memory->release = release;
    return (PyObject *)memory;
}

static PyObject *allocate(PyObject *module, PyObject *argument) {
    int64_t bytes = PyLong_AsLongLong(argument);
    return PyErr_Occurred() ? 0 : own(tw_allocate(bytes), bytes, tw_free_to_system);
}

static PyObject *allocate_result(PyObject *module, PyObject *argument) {
    int64_t bytes = PyLong_AsLongLong(argument);
    return PyErr_Occurred() ? 0 : own(tw_allocate_result(bytes), bytes, drop_result);
}

static PyObject *spare_result_bytes(PyObject *module, PyObject *unused) {
    return PyLong_FromLongLong(tw_spare_result_bytes());
}

static PyObject *free_spare_results(PyObject *module, PyObject *unused) {
    tw_free_spare_results();
    Py_RETURN_NONE;
}

static PyObject *trim_heap(PyObject *module, PyObject *unused) {
#ifdef __GLIBC__
    malloc_trim(0);
#endif
    Py_RETURN_NONE;
}

/* An OpenMP runtime that Python has found. LLVM's and Intel's have GNU's entry point for a parallel region too. */
typedef struct {
    void (*parallel)(void (*function)(void *), void *argument, unsigned threads, unsigned flags);
    int (*thread_number)(void);
} OpenMP;

typedef struct {
    const OpenMP *openmp;
    void (*task)(void *, int);
    void *argument;
} Region;

static void enter_region(void *argument) {
    Region *region = argument;
    region->task(region->argument, region->openmp->thread_number());
}

static void with_openmp(void *openmp, int count, void (*task)(void *, int), void *argument) {
    ((OpenMP *)openmp)->parallel(enter_region, &(Region){openmp, task, argument}, (unsigned)count, 0);
}

static PyObject *create_pool(PyObject *module, PyObject *arguments) {
    int threads, count = 0, cores[TW_MAX_CORES];
    PyObject *listed;
    unsigned long long openmp;
    if (!PyArg_ParseTuple(arguments, "iO!K", &threads, &PyTuple_Type, &listed, &openmp)) return 0;
    for (; count < PyTuple_Size(listed) && count < TW_MAX_CORES; count++)
        cores[count] = (int)PyLong_AsLong(PyTuple_GetItem(listed, count));
    if (PyErr_Occurred()) return 0;
    tw_pool *pool = tw_pool_create(threads, cores, count, openmp ? with_openmp : 0, (void *)openmp);
    return pool ? PyLong_FromVoidPtr(pool) : PyErr_NoMemory();
}

typedef struct {
    tw_run *run;
    tw_entry *entry;
    const void *weights;
    Py_ssize_t input_count, output_count;
    Py_buffer *views;
    tw_tensor tensors[];
} Session;

static void destroy_session(PyObject *capsule) {
    Session *session = PyCapsule_GetPointer(capsule, 0);
    if (session->run) tw_run_destroy(session->run);
    free(session->views);
    free(session);
}

static PyObject *create_session(PyObject *module, PyObject *arguments) {
    unsigned long long entry, weights, pool;
    Py_ssize_t inputs, outputs, blocks;
    if (!PyArg_ParseTuple(arguments, "KKKnnn", &entry, &weights, &pool, &inputs, &outputs, &blocks)) return 0;
    Session *session = calloc(1, sizeof(Session) + (size_t)(inputs + outputs) * sizeof(tw_tensor));
    if (!session) return PyErr_NoMemory();
    *session = (Session){tw_run_create(blocks), (tw_entry *)entry, (void *)weights, inputs, outputs,
                         calloc((size_t)(inputs + outputs), sizeof(Py_buffer))};
    PyObject *capsule = PyCapsule_New(session, 0, destroy_session);
    if (!session->run || !session->views) {
        Py_XDECREF(capsule);
        return PyErr_NoMemory();
    }
    session->run->pool = (tw_pool *)pool;
    return capsule;
}

/* The way back into Python during a call. */
typedef struct {
    PyThreadState *thread;
    PyObject *host, *raised; /* what answers the model's calls, and the exception that it ended with */
} Caller;

/* Python runs signal handlers on one thread only, so no other has a reason to take the GIL during a call. */
static unsigned long signal_thread; /* 0 while it is unknown */

static int note_signal_thread(void *unused) {
    signal_thread = PyThread_get_thread_ident();
    return 0;
}

/* Pending calls run on that same thread. */
static PyObject *find_signal_thread(PyObject *module, PyObject *unused) {
    signal_thread = 0;
    Py_AddPendingCall(note_signal_thread, 0);
    Py_RETURN_NONE;
}

static int signal_arrived(void *context) {
    Caller *caller = context;
    PyEval_RestoreThread(caller->thread);
    int raised = PyErr_CheckSignals();
    caller->thread = PyEval_SaveThread();
    return raised;
}

static int call_python(void *context, int64_t call, int64_t *frame) {
    Caller *caller = context;
    PyEval_RestoreThread(caller->thread);
    PyObject *result = PyObject_CallFunction(caller->host, "LN", (long long)call, PyLong_FromVoidPtr(frame));
    if (!result) {
        PyObject *type, *traceback;
        PyErr_Fetch(&type, &caller->raised, &traceback);
        PyErr_NormalizeException(&type, &caller->raised, &traceback);
        if (traceback) PyException_SetTraceback(caller->raised, traceback);
        Py_XDECREF(type);
        Py_XDECREF(traceback);
    }
    Py_XDECREF(result);
    caller->thread = PyEval_SaveThread();
    return !result;
}

PyObject *integers(const int64_t *values, Py_ssize_t count) {
    PyObject *tuple = PyTuple_New(count);
    for (Py_ssize_t n = 0; tuple && n < count; n++) PyTuple_SetItem(tuple, n, PyLong_FromLongLong(values[n]));
    return tuple;
}

/* Points the tensors at the arrays, and returns how many it got through. An output given as a rank has no data yet. */
static Py_ssize_t borrow(Session *session, PyObject *arrays) {
    Py_ssize_t n = 0;
    for (; n < session->input_count + session->output_count; n++) {
        PyObject *array = PyList_GetItem(arrays, n);
        Py_buffer *view = &session->views[n];
        int is_input = n < session->input_count;
        *view = (Py_buffer){0};
        if (!array) break;
        if ((is_input || !PyLong_Check(array)) && PyObject_GetBuffer(array, view, is_input ? PyBUF_ND : PyBUF_CONTIG))
            break;
        session->tensors[n].data = view->buf;
        session->tensors[n].bytes = view->len;
        for (int axis = 0; axis < view->ndim && axis < TW_MAX_RANK; axis++)
            session->tensors[n].shape[axis] = view->shape[axis];
    }
    return n;
}

static PyObject *call(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    if (count != 4) return PyErr_Format(PyExc_TypeError, "call takes 4 arguments");
    Session *session = PyCapsule_GetPointer(arguments[0], 0);
    if (!session) return 0;
    PyObject *arrays = arguments[1];
    tw_run *run = session->run;
    Caller caller = {0, arguments[2], 0};
    run->tallies = PyLong_AsVoidPtr(arguments[3]);
    Py_ssize_t borrowed = borrow(session, arrays);
    if (!PyErr_Occurred()) {
        run->interrupted = !signal_thread || signal_thread == PyThread_get_thread_ident() ? signal_arrived : 0;
        caller.thread = PyEval_SaveThread();
        run->host = call_python;
        run->context = &caller;
        tw_call(session->entry, run, session->weights, session->tensors, session->tensors + session->input_count);
        PyEval_RestoreThread(caller.thread);
    }
    for (Py_ssize_t n = 0; n < borrowed; n++) {
        tw_tensor *tensor = &session->tensors[n];
        if (session->views[n].obj) {
            PyBuffer_Release(&session->views[n]);
        } else if (run->failure || PyErr_Occurred()) {
            drop_result(tensor->data, tensor->bytes);
        } else {
            PyObject *shape = integers(tensor->shape, PyLong_AsSsize_t(PyList_GetItem(arrays, n)));
            PyObject *result = Py_BuildValue("NN", own(tensor->data, tensor->bytes, drop_result), shape);
            if (result) PyList_SetItem(arrays, n, result);
        }
    }
    if (PyErr_Occurred()) return 0;
    if (!run->failure) Py_RETURN_NONE;
    PyObject *details = caller.raised ? caller.raised : integers(run->details, TW_MAX_DETAILS);
    return Py_BuildValue("LLN", (long long)run->failure, (long long)run->site, details);
}

static PyObject *lend_state(PyObject *module, PyObject *arguments) {
    PyObject *capsule;
    unsigned long long table;
    Py_ssize_t count;
    if (!PyArg_ParseTuple(arguments, "OKn", &capsule, &table, &count)) return 0;
    Session *session = PyCapsule_GetPointer(capsule, 0);
    if (!session) return 0;
    tw_lend_state(session->run, (tw_state_tensor *)table, count);
    Py_RETURN_NONE;
}

static PyObject *return_state(PyObject *module, PyObject *arguments) {
    PyObject *capsule;
    int commits;
    if (!PyArg_ParseTuple(arguments, "Op", &capsule, &commits)) return 0;
    Session *session = PyCapsule_GetPointer(capsule, 0);
    if (!session) return 0;
    tw_return_state(session->run, commits);
    Py_RETURN_NONE;
}

static PyObject *reserve_block(PyObject *module, PyObject *arguments) {
    unsigned long long address;
    long long bytes;
    if (!PyArg_ParseTuple(arguments, "KL", &address, &bytes)) return 0;
    tw_block *block = (tw_block *)address;
    return PyBool_FromLong(tw_grow(block, bytes, block->bytes)); /* which leaves it as it is if it fails */
}

static PyObject *free_block(PyObject *module, PyObject *address) {
    tw_block *block = PyLong_AsVoidPtr(address);
    if (!block) return 0;
    tw_free_to_system(block->data, block->bytes);
    *block = (tw_block){0};
    Py_RETURN_NONE;
}

static PyObject *output_shape(PyObject *module, PyObject *arguments) {
    PyObject *capsule;
    Py_ssize_t output, rank;
    if (!PyArg_ParseTuple(arguments, "Onn", &capsule, &output, &rank)) return 0;
    Session *session = PyCapsule_GetPointer(capsule, 0);
    return session ? integers(session->tensors[session->input_count + output].shape, rank) : 0;
}

static PyObject *is_oversized(PyObject *module, PyObject *capsule) {
    Session *session = PyCapsule_GetPointer(capsule, 0);
    return session ? PyBool_FromLong(tw_run_is_oversized(session->run)) : 0;
}

static PyObject *usable_cores(PyObject *module, PyObject *unused) { return PyLong_FromLong(tw_usable_cores()); }

static PyObject *allowed_cores(PyObject *module, PyObject *unused) {
    int cores[TW_MAX_CORES], count = tw_allowed_cores(cores);
    int64_t wide[TW_MAX_CORES];
    for (int n = 0; n < count; n++) wide[n] = cores[n];
    return integers(wide, count);
}

static PyObject *cache_bytes(PyObject *module, PyObject *level) {
    return PyLong_FromLongLong(tw_cache_bytes((int)PyLong_AsLong(level)));
}

static PyObject *processor_extensions(PyObject *module, PyObject *unused) {
    return PyLong_FromLong(tw_processor_extensions(~0));
}

static PyObject *evict(PyObject *module, PyObject *array) {
    Py_buffer view;
    if (PyObject_GetBuffer(array, &view, PyBUF_SIMPLE)) return 0;
    tw_evict(view.buf, view.len);
    PyBuffer_Release(&view);
    Py_RETURN_NONE;
}

static PyObject *checksum(PyObject *module, PyObject *array) {
    Py_buffer view;
    if (PyObject_GetBuffer(array, &view, PyBUF_SIMPLE)) return 0;
    uint64_t sum = tw_checksum(view.buf, view.len);
    PyBuffer_Release(&view);
    return PyLong_FromUnsignedLongLong(sum);
}

static PyMethodDef methods[] = {
    {"allocate", allocate, METH_O, 0},
    {"allocate_result", allocate_result, METH_O, 0},
    {"spare_result_bytes", spare_result_bytes, METH_NOARGS, 0},
    {"free_spare_results", free_spare_results, METH_NOARGS, 0},
    {"trim_heap", trim_heap, METH_NOARGS, 0},
    {"create_pool", create_pool, METH_VARARGS, 0},
    {"create_session", create_session, METH_VARARGS, 0},
    {"call", (PyCFunction)(void (*)(void))call, METH_FASTCALL, 0},
    {"lend_state", lend_state, METH_VARARGS, 0},
    {"return_state", return_state, METH_VARARGS, 0},
    {"reserve_block", reserve_block, METH_VARARGS, 0},
    {"free_block", free_block, METH_O, 0},
    {"output_shape", output_shape, METH_VARARGS, 0},
    {"is_oversized", is_oversized, METH_O, 0},
    {"find_signal_thread", find_signal_thread, METH_NOARGS, 0},
    {"processor_extensions", processor_extensions, METH_NOARGS, 0},
    {"usable_cores", usable_cores, METH_NOARGS, 0},
    {"allowed_cores", allowed_cores, METH_NOARGS, 0},
    {"cache_bytes", cache_bytes, METH_O, 0},
    {"evict", evict, METH_O, 0},
    {"checksum", checksum, METH_O, 0},
    {"read_capsule", read_capsule, METH_O, 0},
    {"read_exchanged", (PyCFunction)(void (*)(void))read_exchanged, METH_FASTCALL, 0},
    {"make_capsule", make_capsule, METH_VARARGS, 0},
    {0, 0, 0, 0},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", 0, -1, methods, 0, 0, 0, 0};

PyMODINIT_FUNC PyInit__native(void) {
    memory_type = (PyTypeObject *)PyType_FromSpec(&memory_spec);
    PyObject *module = memory_type ? PyModule_Create(&definition) : 0;
    if (module && PyModule_AddIntConstant(module, "MIN_RECYCLED_BYTES", TW_MIN_RECYCLED_BYTES)) Py_CLEAR(module);
    if (module) tw_begin_recycling();
    return module;
}
