// For the mends that are preloaded into a worker, and so replace its functions by their names.
#pragma once

#include <dlfcn.h>

// The worker's own function of this mangled name, or null.
template <typename Function>
Function *original(const char *name) {
    return reinterpret_cast<Function *>(dlsym(RTLD_NEXT, name));
}
