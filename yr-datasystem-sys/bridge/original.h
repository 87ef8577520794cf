// For the mends, which replace the datasystem's functions by their names.
#pragma once

#include <dlfcn.h>

// The datasystem's own function of this mangled name, or null.
template <typename Function>
Function *original(const char *name) {
    return reinterpret_cast<Function *>(dlsym(RTLD_NEXT, name));
}
