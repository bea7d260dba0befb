/* DLPack tensors on their way into and out of a model. Generated code trusts whatever passes the checks here. */
#include "interface.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const int64_t MAX_ELEMENTS = (int64_t)1 << 56; /* generated code counts on this, to rule out overflow */

/* Cutting a long name short can split a character. What is left of one becomes dots. */
static void mend_utf8(char *text) {
    while (*text) {
        unsigned char lead = (unsigned char)*text;
        size_t expected = lead >= 0xf0 ? 4 : lead >= 0xe0 ? 3 : lead >= 0xc0 ? 2 : 1, found = 1;
        while (found < expected && (text[found] & 0xc0) == 0x80) found++;
        if (found < expected) memset(text, '.', found);
        text += found;
    }
}

tw_status tw_fail(tw_error *error, tw_status status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    if (error) vsnprintf(error->message, sizeof error->message, format, arguments);
    va_end(arguments);
    if (error) mend_utf8(error->message);
    return status;
}

typedef struct {
    char text[64];
} type_name;

static type_name name_of(DLDataType dtype) {
    static const char *const kinds[] = {"int", "uint", "float", "handle", "bfloat", "complex", "bool"};
    type_name name;
    if (dtype.code < sizeof kinds / sizeof *kinds && dtype.lanes == 1)
        snprintf(name.text, sizeof name.text, "%s%d", kinds[dtype.code], dtype.bits);
    else
        snprintf(name.text, sizeof name.text, "(code %d, bits %d, lanes %d)", dtype.code, dtype.bits, dtype.lanes);
    return name;
}

#define REFUSE(format, ...) \
    return tw_fail(error, TW_BAD_ARGUMENT, "the %s '%.400s' " format, role, port->name, __VA_ARGS__)

tw_status tw_check_shape(const char *role, const tw_port *port, const int64_t *expected, const int64_t *found,
                         tw_error *error) {
    for (int axis = 0; axis < port->ndim; axis++)
        if (expected[axis] >= 0 && found[axis] != expected[axis])
            REFUSE("must have a size of %lld on axis %d, but has %lld", (long long)expected[axis], axis,
                   (long long)found[axis]);
    return TW_SUCCESS;
}

static tw_status borrow_one(const char *role, const tw_port *port, const DLTensor *given, tw_tensor *tensor,
                            tw_error *error) {
    static int64_t nothing; /* the data of an empty tensor, where null would ask for an allocation */
    int32_t device;
    memcpy(&device, &given->device.device_type, sizeof device);
    if (device != kDLCPU) REFUSE("must be on the CPU, but is on a device of type %d", (int)device);
    if (memcmp(&given->dtype, &port->dtype, sizeof port->dtype))
        REFUSE("must be %s, but is %s", name_of(port->dtype).text, name_of(given->dtype).text);
    if (given->ndim != port->ndim) REFUSE("must have rank %d, but has rank %d", (int)port->ndim, (int)given->ndim);
    if (given->ndim && !given->shape) REFUSE("has a null %s", "shape");

    int64_t count = 1, unless_empty = 1, width = port->dtype.bits / 8;
    for (int axis = 0; axis < port->ndim; axis++) {
        int64_t size = tensor->shape[axis] = given->shape[axis];
        if (size < 0) REFUSE("has a negative size on axis %d: %lld", axis, (long long)size);
        if (size && size > (MAX_ELEMENTS - 1) / unless_empty)
            REFUSE("is too large, with a size of %lld", (long long)size);
        count *= size;
        unless_empty *= size ? size : 1;
    }
    tw_status status = tw_check_shape(role, port, port->shape, given->shape, error);
    if (status) return status;
    tensor->bytes = count * width;
    tensor->data = &nothing;
    if (!count) return TW_SUCCESS;

    int64_t dense = 1;
    for (int axis = port->ndim - 1; given->strides && axis >= 0; dense *= given->shape[axis--])
        if (given->shape[axis] > 1 && given->strides[axis] != dense)
            REFUSE("must be dense and row-major, with a stride of %lld on axis %d, but has %lld", (long long)dense,
                   axis, (long long)given->strides[axis]);
    if (!given->data) REFUSE("has null %s", "data");
    uintptr_t room = UINTPTR_MAX - (uintptr_t)given->data, address = (uintptr_t)given->data + given->byte_offset;
    if (given->byte_offset >= (uint64_t)MAX_ELEMENTS || given->byte_offset + (uint64_t)tensor->bytes > room)
        REFUSE("runs past the end of memory, with a byte_offset of %llu", (unsigned long long)given->byte_offset);
    if (address % (uintptr_t)width) REFUSE("must be aligned to its elements of %d bytes", (int)width);
    tensor->data = (char *)given->data + given->byte_offset;
    return TW_SUCCESS;
}

tw_status tw_borrow(const char *role, const tw_port *ports, size_t expected, const DLTensor *given, size_t count,
                    tw_tensor *tensors, tw_error *error) {
    if (count != expected)
        return tw_fail(error, TW_BAD_ARGUMENT, "the model's count of %ss is %llu, not %llu", role,
                       (unsigned long long)expected, (unsigned long long)count);
    if (count && !given) return tw_fail(error, TW_BAD_ARGUMENT, "the array of %ss is null", role);
    tw_status status = TW_SUCCESS;
    for (size_t n = 0; n < count && !status; n++) status = borrow_one(role, &ports[n], &given[n], &tensors[n], error);
    return status;
}

static void delete_output(DLManagedTensor *output) {
    tw_drop_result(output->dl_tensor.data);
    free(output);
}

/* Takes over the tensor's data, unless it returns null. */
DLManagedTensor *tw_hand_over(const tw_port *port, const tw_tensor *tensor) {
    DLManagedTensor *output = malloc(sizeof *output + 2 * (size_t)port->ndim * sizeof(int64_t));
    if (!output) return 0;
    int64_t *shape = (int64_t *)(output + 1), *strides = shape + port->ndim, stride = 1;
    for (int axis = port->ndim - 1; axis >= 0; axis--) {
        shape[axis] = tensor->shape[axis];
        strides[axis] = stride;
        stride *= tensor->bytes ? shape[axis] : 1;
    }
    DLTensor view = {tensor->data, {kDLCPU, 0}, port->ndim, port->dtype, shape, strides, 0};
    *output = (DLManagedTensor){view, 0, delete_output};
    return output;
}
