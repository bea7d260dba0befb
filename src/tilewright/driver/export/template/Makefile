# Builds a static and a shared library of @NAME@, and the example, for @TRIPLE@.
#
#   make OPENMP=-fopenmp             allows TW_OPENMP
#   make CROSS=aarch64-linux-gnu-    uses the tools with this prefix
#   make ASSEMBLE=1                  assembles code/@NAME@.s, in place of code/@NAME@.o
#
# Run `make clean` after changing any of these.

ifdef CROSS
CC := $(CROSS)gcc
CXX := $(CROSS)g++
AR := $(CROSS)ar
AS := $(CROSS)as
endif
CFLAGS ?= -O2
CXXFLAGS ?= -O2

SYSTEM := @SYSTEM@
ifeq ($(SYSTEM),windows)
SHARED := @NAME@.dll
EXAMPLE := example.exe
LDFLAGS ?= -static
else
SHARED := lib@NAME@.$(if $(filter apple,$(SYSTEM)),dylib,so)
EXAMPLE := example
THREADS := -pthread
endif
STATIC := lib@NAME@.a
OBJECTS := @NAME@_interface.o $(if $(ASSEMBLE),@NAME@_assembled.o,code/@NAME@.o)
LINKING := $(LDFLAGS) $(OPENMP) $(THREADS) -lm $(LDLIBS)

.SUFFIXES:
.PHONY: all clean

all: $(STATIC) $(SHARED) $(EXAMPLE)

@NAME@_interface.o: code/@NAME@_interface.c $(wildcard runtime/* include/*)
	$(CC) -std=gnu11 -fPIC -iquote include $(CPPFLAGS) $(CFLAGS) $(OPENMP) $(THREADS) -c $< -o $@

@NAME@_assembled.o: code/@NAME@.s
	$(AS) $(ASFLAGS) $< -o $@

$(STATIC): $(OBJECTS)
	$(RM) $@
	$(AR) rcs $@ $^

$(SHARED): $(OBJECTS)
	$(CC) -shared $(CFLAGS) $^ -o $@ $(LINKING)

$(EXAMPLE): example.cpp npy.hpp $(STATIC)
	$(CXX) -std=c++17 -iquote include $(CPPFLAGS) $(CXXFLAGS) $< $(STATIC) -o $@ $(LINKING)

clean:
	$(RM) $(STATIC) $(SHARED) $(EXAMPLE) @NAME@_interface.o @NAME@_assembled.o
